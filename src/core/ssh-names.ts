export const HOST_SUFFIX = ".barista";
/** SSH always names a user. This name stands for the workload's. */
export const DEFAULT_USER = "barista-default";
