#!/usr/bin/env bash
# Builds build/bin/stridemesh, installing what that needs, and runs the main job on 4 ranks.
# The arguments go to `stridemesh run`; -n picks another number of ranks.
# MPICXX or MPI_HOME in the environment names an MPI, and STRIDEMESH_BUILD_DIR another folder.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/setup.sh"

folder=${STRIDEMESH_BUILD_DIR:-$root/build}
need_build_tools "$folder"
install_missing

if ! is_configured "$folder"; then
  say "building ${folder#"$root/"}/bin/stridemesh, which takes a few minutes the first time"
  cuda=OFF
  if has_gpu; then cuda=AUTO; fi
  configure "$folder" -DSTRIDEMESH_BUILD_TESTS=OFF -DSTRIDEMESH_CUDA=$cuda
elif ! has_chosen_mpi "$folder"; then
  say "building again, with the MPI of $(find_mpicxx "$folder")"
  configure "$folder"
fi
if [[ $(cached "$folder" STRIDEMESH_CUDA) == OFF ]] && has_gpu; then
  say "there is a GPU, but the build has CUDA off; to use it: cmake -B $folder -DSTRIDEMESH_CUDA=AUTO"
fi
build "$folder" --target stridemesh_command

exec "$folder/bin/stridemesh" run -n 4 "$@"
