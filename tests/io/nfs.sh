#!/usr/bin/env bash
# Checks saves and loads on a real NFS client, with two mounts as two hosts: tests/io/nfs.sh [PROGRAM]
#
# It boots Debian's kernel under QEMU, with no network but its own loopback, and runs nfs_check.cpp
# there, or PROGRAM. The kernel and the server are only unpacked, in build-nfs/. It needs x86-64.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../../launch/setup.sh"

work=$root/build-nfs
debian=$work/packages
guest=$work/guest
# With nolock, each host's locks are its own, as with Lustre's localflock.
mounts=("vers=4.2" "vers=3,proto=tcp,mountproto=tcp" "vers=3,proto=tcp,mountproto=tcp,nolock")

unpack_packages() {
  local kernel deb draft=$debian.partial
  say "unpacking a kernel and an NFS server in build-nfs/"
  kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" {print $2}')
  rm -rf "$draft"
  mkdir -p "$draft"
  (cd "$draft" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$kernel" busybox-static \
    nfs-kernel-server nfs-common rpcbind netbase libevent-core-2.1-7 libsqlite3-0 libtirpc3 \
    libtirpc-common libwrap0 libnsl2)
  for deb in "$draft"/*.deb; do dpkg-deb --extract "$deb" "$draft"; done
  rm "$draft"/*.deb
  mv "$draft" "$debian"
}

unpacked() { find "$debian" -type f -path "*$1" -print -quit; }

# add_program PATH NAME: with the libraries that it loads.
add_program() {
  local folders=$debian/lib/x86_64-linux-gnu:$debian/usr/lib/x86_64-linux-gnu
  cp "$1" "$guest/bin/$2"
  LD_LIBRARY_PATH=$folders ldd "$1" | awk '$2 == "=>" {print $3}' |
    xargs cp --dereference --update --target-directory "$guest/lib"
}

# add_module NAME: after those that it depends on.
add_module() {
  local file needed
  file=$(unpacked "/${1//[-_]/[-_]}.ko*")
  [[ ! -f $guest/modules/$1.ko ]] || return 0
  if [[ $file == *.xz ]]; then xz --decompress --stdout "$file"; else cat "$file"; fi >"$guest/modules/$1.ko"
  for needed in $(tr '\0' '\n' <"$guest/modules/$1.ko" | sed -n 's/^depends=//p' | tr ,- ' _'); do
    add_module "$needed"
  done
  echo "$1" >>"$guest/modules/order"
}

make_guest() {
  local name
  rm -rf "$guest"
  mkdir -p "$guest"/{bin,dev,etc,export,lib,lib64,modules,proc,root,run,var/lib/nfs/{sm,sm.bak}}
  cp "$(unpacked bin/busybox)" "$guest/bin"
  cp --dereference /lib64/ld-linux-x86-64.so.2 "$guest/lib64"
  cp "$debian"/etc/{netconfig,protocols,rpc,services} "$guest/etc"
  for name in rpcbind rpc.statd rpc.mountd rpc.nfsd exportfs; do
    add_program "$(unpacked "bin/$name")" "$name"
  done
  add_program "$1" check
  for name in nfsd nfsv3 nfsv4; do add_module "$name"; done

  cat >"$guest/init" <<EOF
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin LD_LIBRARY_PATH=/lib
mount -t proc proc /proc
mount -t devtmpfs dev /dev
mount -t tmpfs -o size=4m export /export
ip link set lo up
for name in \$(cat /modules/order); do insmod /modules/\$name.ko; done
mount -t nfsd nfsd /proc/fs/nfsd
ln -s /run /var/run
printf '%s:x:0:0::/:\n' root _rpc >/etc/passwd
echo '127.0.0.1 localhost' >/etc/hosts
touch /var/lib/nfs/etab
rpcbind
rpc.statd --no-notify
exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check 127.0.0.1:/export
rpc.mountd
rpc.nfsd --grace-time 10 4
echo Y >/proc/fs/nfsd/v4_end_grace 2>/dev/null
echo Y >/proc/fs/lockd/nlm_end_grace
check ${mounts[*]} && echo 'NFS checks passed'
reboot -f
EOF
  chmod +x "$guest/init"
  (cd "$guest" && find . | bin/busybox cpio -o -H newc) >"$work/initramfs" 2>/dev/null
}

need qemu-system-x86 has_program qemu-system-x86_64
install_missing
if (($# == 0)); then
  need_build_tools
  need_test_tools
  install_missing
  configure "$root/build" -DSTRIDEMESH_BUILD_TESTS=ON
  build "$root/build" --target nfs_check
fi
[[ -d $debian ]] || unpack_packages
make_guest "${1:-$root/build/tests/io/nfs_check}"

# The memory also holds NCCL, in a CUDA build.
timeout --foreground 1800 qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 2048 -nodefaults -nic none \
  -display none -serial stdio -no-reboot -kernel "$(unpacked '/boot/vmlinuz-*')" -initrd "$work/initramfs" \
  -append 'console=ttyS0 quiet panic=-1' </dev/null | tee "$work/log"
grep -q '^NFS checks passed' "$work/log"
