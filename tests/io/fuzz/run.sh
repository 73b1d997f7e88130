#!/usr/bin/env bash
# Fuzzes the parsers of headers and manifests: tests/io/fuzz/run.sh [SECONDS_EACH]
# It needs clang with its sanitizer runtime and OpenMP. Findings land in build-fuzz/.
# The seeds of the zip, torch and dcp parsers need the PyTorch that tests/run.sh installs.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../../../launch/setup.sh"
cd "$root"

configure build-fuzz -DCMAKE_CXX_COMPILER=clang++ -DSTRIDEMESH_CUDA=OFF \
  -DSTRIDEMESH_BUILD_TESTS=OFF -DSTRIDEMESH_BUILD_FUZZERS=ON
build build-fuzz --target fuzz_npy fuzz_safetensors fuzz_index fuzz_zip fuzz_torch fuzz_dcp \
  fuzz_manifest
cd build-fuzz

mkdir -p corpus/{npy,safetensors,index,zip,torch,dcp}
printf '\x93NUMPY\x01\x00\x50\x00%-80s123456789012' \
  "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 3), }" > corpus/npy/seed
printf '\xa0\0\0\0\0\0\0\0%-160s123456' \
  '{"__metadata__":{"k":"v"},"a":{"dtype":"I16","shape":[1,3],"data_offsets":[0,6]},
    "b":{"dtype":"F32","shape":[0,2],"data_offsets":[6,6]}}' > corpus/safetensors/seed
echo '{"metadata":{"total_size":6},"weight_map":{"a":"b/c.d","\u00e9":"e"}}' > corpus/index/seed
"$venv/bin/python" - <<'SEEDS' || say "going on without seeds from PyTorch"
import os, numpy, torch, torch.distributed.checkpoint as dcp
x = torch.ones(2, 3)
state = {"a": x.T, "b": [x[:, ::2]], "c": (2**70, b"d", {0.5: {1}}, x.dtype, x.device)}
numpy.savez("corpus/zip/stored", a=x.numpy())
numpy.savez_compressed("corpus/zip/deflated", a=x.numpy())
torch.save(state, "corpus/zip/seed.pt")
torch.save(state, "corpus/torch/seed.pt", _use_new_zipfile_serialization=False)
dcp.save(state, checkpoint_id="dcp-seed")
os.replace("dcp-seed/.metadata", "corpus/dcp/seed")
SEEDS

for parser in npy safetensors index zip torch dcp; do
  "bin/fuzz_$parser" -max_total_time="${1:-60}" -malloc_limit_mb=16 -timeout=5 "corpus/$parser"
done

# The first byte chooses the parser. A layout may list four million ranks, hence the higher limit.
mkdir -p corpus/manifest
printf '\0\1\1w\0\0\1\0\0\0\0\1\x24shape 4; mesh 2; dim 0 over 0 even 4\1\1w\0\0\1\0\0\0\0\0\1\4\1\1\1\2' \
  > corpus/manifest/seed
printf '\1\3\1\3\0\2\3\0\2\1\3\2\3\2' > corpus/manifest/request
bin/fuzz_manifest -max_total_time="${1:-60}" -malloc_limit_mb=64 -timeout=5 corpus/manifest
