import { mkdir, writeFile } from "node:fs/promises";
import { guestCommand } from "../../bundles/index.js";
import { BOOTSTRAP_FILE, GUEST_BOOT_DIR, GUEST_BUNDLE_DIR } from "../../core/guest-layout.js";
import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { run } from "../../host/programs.js";
import { HOST_MAC, type Network } from "../../network/network.js";
import { writeBootstrap } from "../boot-inputs.js";
import { guestLimits, processLimit } from "../limits.js";
import type { RunDir } from "../local/run-dir.js";
import type { Sandbox } from "../runtime.js";

/** What a guest prints if it got as far as running programs, and was given no instance. */
export const TRIAL_PASSED = "The trial boot has passed.";

/** The guest's first program. If it ends, the kernel panics and QEMU exits. */
export const INIT = `#!/busybox sh
set -e
bb() { /busybox "$@"; }
bb mkdir -p /sys /dev /image /disk /root
bb mount -t sysfs sysfs /sys
bb mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do bb insmod "$module"; done
[ -e /settings ] || { echo "${TRIAL_PASSED}"; bb reboot -f; }
. /settings

# The order in which the kernel finds the disks is not promised, so each has a name.
for device in /sys/block/vd*; do
  read -r name <"$device/serial" || true
  eval "$name=/dev/\${device##*/}"
done
bb mount -t erofs -o ro "$image" /image
bb mount -t ext4 -o noatime,discard,noinit_itable,commit=1 "$disk" /disk
bb mount -t overlay -o lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=off overlay /root

cd /root
bb mkdir -p proc sys dev .${GUEST_BUNDLE_DIR} .${GUEST_BOOT_DIR} /dev/pts
bb mount -t proc proc proc
bb mount --move /sys sys
bb mount -t erofs -o ro "$agent" .${GUEST_BUNDLE_DIR}
bb mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
bb mount --move /dev dev
bb ln -s /proc/self/fd dev/fd
bb ln -s fd/0 dev/stdin
bb ln -s fd/1 dev/stdout
bb ln -s fd/2 dev/stderr
bb mount -t tmpfs -o mode=755 tmpfs .${GUEST_BOOT_DIR}
bb cp /${BOOTSTRAP_FILE} .${GUEST_BOOT_DIR}
bb mount -o remount,ro tmpfs .${GUEST_BOOT_DIR}

bb mount -t cgroup2 cgroup2 sys/fs/cgroup
echo +pids >sys/fs/cgroup/cgroup.subtree_control
bb mkdir sys/fs/cgroup/instance
echo "$processes" >sys/fs/cgroup/instance/pids.max
echo 0 >sys/fs/cgroup/instance/cgroup.procs
ulimit -Hn 1048576
ulimit -Sn 65536
# As in a container on a large host, memory that is asked for counts only once it is used.
echo 1 >proc/sys/vm/overcommit_memory
# A machine that is killed loses what its kernel had not written yet.
echo 100 >proc/sys/vm/dirty_expire_centisecs
echo 100 >proc/sys/vm/dirty_writeback_centisecs

echo "$hostname" >proc/sys/kernel/hostname
echo 0 >proc/sys/net/ipv4/ip_unprivileged_port_start
echo 1 >proc/sys/net/ipv6/conf/eth0/disable_ipv6
bb ip link set lo up
bb ip address add "$address/32" dev eth0
bb ip link set eth0 up
bb ip route add "$gateway" dev eth0
bb ip route add default via "$gateway"
bb arp -s "$gateway" ${HOST_MAC}

cd /
start_agent
`;

/** The kernel reads one archive after another into the same root. */
const PACK = `for folder; do
  (cd "$folder/" && find . | "$OLDPWD/bundle/initramfs/busybox" cpio -o -H newc) || exit
done >jail/initramfs`;

/** Packs the bundle's files and those in `folders` for the jail. */
export async function packInitramfs(dir: RunDir, ...folders: string[]): Promise<void> {
  await run("sh", ["-c", PACK, "pack", "bundle/initramfs", ...folders], { cwd: dir.path });
}

/** Makes the initramfs of one boot. It holds the instance's secrets, which a command line could not. */
export async function writeInitramfs(dir: RunDir, sandbox: Sandbox, network: Network) {
  const { instanceId, guestAddress: address, resources } = sandbox;
  const hostname = instanceId.toLowerCase();
  const files = network.guestFiles(hostname, address);
  const bootstrap = { ...sandbox.bootstrap, ...guestLimits(Kernel.OWN, resources), files };
  const { argv, env } = await guestCommand(dir.file("bundle"));
  const command = [
    ...["/busybox", "env", "-i", ...Object.entries(env).map((pair) => pair.join("="))],
    ...["/busybox", "switch_root", "/root", ...argv],
  ];
  const gateway = network.gatewayOf(address);
  const settings = `hostname=${hostname} address=${address} gateway=${gateway}
processes=${processLimit(resources)}
start_agent() { exec ${command.map(quoted).join(" ")}; }
`;
  await mkdir(dir.file("boot"));
  await writeFile(dir.file("boot/settings"), settings);
  await writeBootstrap(dir.file("boot"), bootstrap);
  await packInitramfs(dir, "boot");
}

function quoted(word: string): string {
  return `'${word.replaceAll("'", `'\\''`)}'`;
}
