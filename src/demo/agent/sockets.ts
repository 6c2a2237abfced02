/** Each connection here is one ACP client. */
export const ACP_SOCKET = "/tmp/acp.sock";

/** A connection here makes the agent dial its provider again. The reply is empty on success. */
export const RECONNECT_SOCKET = "/tmp/reconnect.sock";
