export const DNS_PORT = 53;

// The firewall redirects guests to these, on the gateway's address. A resolver of the host may hold port
// 53 on every address. No service is assigned these, and only root can take them.

/** The network helper takes questions here. */
export const RELAY_PORT = 253;

/** The egress proxy takes both connections and questions here. */
export const PROXY_PORT = 254;
