// What a node adds to a request that it passes on to another. Only the listener for peers believes them.

export const CALLER_HEADER = "barista-caller";
export const HOPS_HEADER = "barista-hops";
/** The gateway's client was on the loopback of the node that it asked. */
export const LOOPBACK_HEADER = "barista-loopback";
/** An instance that moves while it is asked for takes a second hop. */
export const MAX_HOPS = 4;
