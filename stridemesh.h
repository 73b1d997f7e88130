#pragma once

// The whole public interface.

#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/lod.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/dist/compute/call_kernel.h>
#include <stridemesh/dist/compute/compute.h>
#include <stridemesh/dist/context.h>
#include <stridemesh/dist/dist_tensor.h>
#include <stridemesh/dist/indexing/indexing.h>
#include <stridemesh/dist/io/npy.h>
#include <stridemesh/dist/io/safetensors.h>
#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/prepare_data.h>
#include <stridemesh/dist/reshard.h>
#include <stridemesh/kernels/backend.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/launch/init.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/npy.h>
#include <stridemesh/transform/prepare_data.h>
#include <stridemesh/transform/safetensors.h>
#include <stridemesh/transform/view_grads.h>
