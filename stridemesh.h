#pragma once

// The whole public interface.

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/launch/init.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/npy.h>
#include <stridemesh/transform/prepare_data.h>
#include <stridemesh/transform/safetensors.h>
