/** A command that holds its input open until it is asked to read that. */
export const HOLD = "(until [ -e /go ]; do usleep 200000; done; cat >/seen) >/dev/null 2>&1";

export const READ_HELD = "touch /go; until [ -s /seen ]; do usleep 100000; done; cat /seen";
