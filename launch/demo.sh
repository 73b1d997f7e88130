#!/usr/bin/env bash
# Builds build/bin/stridemesh, installing what that needs, and runs the main job on 4 ranks.
# The arguments go to `stridemesh run`; -n picks another number of ranks.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/setup.sh"

need_build_tools
install_missing

if ! is_configured "$root/build"; then
  say "building build/bin/stridemesh, which takes a few minutes the first time"
  cuda=OFF
  if has_gpu; then cuda=AUTO; fi
  configure "$root/build" -DSTRIDEMESH_BUILD_TESTS=OFF -DSTRIDEMESH_CUDA=$cuda
elif has_gpu && grep -q '^STRIDEMESH_CUDA:.*=OFF' "$root/build/CMakeCache.txt"; then
  say "there is a GPU, but build/ has CUDA off; to use it: cmake -B build -DSTRIDEMESH_CUDA=AUTO"
fi
build "$root/build" --target stridemesh_command

exec "$root/build/bin/stridemesh" run -n 4 "$@"
