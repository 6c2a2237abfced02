/**
 * The launcher runs in mount and network namespaces of its own, and stays to hold them. The kernel
 * therefore takes the mounts, the loop device and the link away when the sandbox's processes end.
 *
 * It knows no instance, so it can be started long before one needs it. Its arguments are runsc's
 * command, which it starts at once. runsc opens its log before it reads anything, and that is a named
 * pipe, so it waits there until the launcher opens the other end.
 *
 * The launcher does so when the node says "go" on descriptor 3, or dies. Only a node that means the guest
 * to run has put config.json in place by then. Without that file runsc fails, and the launcher ends.
 * With it, the launcher needs the node no more. The file "unused" has content for as long as it is
 * certain that the memory image has not run.
 */
export const LAUNCHER_SCRIPT = `
set -e
trap '' PIPE

# A spare that outlives its node removes itself. Its cgroup must be empty for that.
remove_spare() {
  [ ! -e instance ] || return
  for file in $OTHER_CGROUP_FILES; do mkdir -p "\${file%/*}" && echo 0 >"$file"; done
  rmdir $CGROUP_FOLDERS
  rm -rf "$FOLDER"
}
trap 'set +e; remove_spare' EXIT

# The guest can write to what runsc is given as output, so errors come by way of the log.
start_runsc() {
  { set +e; "$@" >/dev/null 2>&1; status=$?; : >ended; printf '\\nEND\\n' >runsc.log; exit $status; } 3>&- &
}

for file in $CGROUP_FILES; do echo 0 >"$file"; done
echo $$ >holder.pid
echo $PPID >reaper.pid
start_runsc "$@"
echo $$ >&3 || true
read -r go <&3 || true

if [ -e config.json ]; then
  # This runsc was killed while it waited, or is of a release that does not wait.
  if [ -e ended ]; then kill -KILL $!; start_runsc "$@"; fi
  : >unused
fi
exec 4<>runsc.log
while read -r line <&4 && [ "$line" != END ]; do printf '%s\\n' "$line"; done
wait $! || {
  # runsc reports its own failures with 128. After a signal, the guest may have run.
  [ $? -gt 128 ] || printf %s "$IMAGE" >unused
  exit 1
}
: >running
echo running >&3 || true
# The memory image will have what this file holds, so the disk need not keep it.
rm -f "$TMPFS_FILE" || true
exec sleep infinity 3>&- 4<&-
`;
