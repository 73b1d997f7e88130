#pragma once

// The whole public interface.

#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/lod.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/layout/layout_spec.h>
#include <stridemesh/dist/ops/call_kernel.h>
#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/safetensors.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>
#include <stridemesh/kernels/backend.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/launch/init.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/grads.h>
#include <stridemesh/transform/ops/sparse.h>
#include <stridemesh/transform/ops/view_grads.h>
#include <stridemesh/transform/prepare_data.h>
#include <stridemesh/version.h>
