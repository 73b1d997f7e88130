#pragma once

// The steps that programs are made of. Each draws its operands, calls one op, and checks it.

#include <stridemesh/tools/verify/case.h>

namespace stridemesh::command::cases {

// view_steps.cpp
void view_step(Case& c);
void view_grad_step(Case& c);
void as_strided_step(Case& c);
void pieces_grad_step(Case& c);

// move_steps.cpp
void reshard_step(Case& c);
void bulk_step(Case& c);
void copy_step(Case& c);
void cast_step(Case& c);
void cat_step(Case& c);
void write_step(Case& c);
void write_many_step(Case& c);
void write_grad_step(Case& c);
void refused_write_step(Case& c);

// file_step.cpp
void file_step(Case& c);

// index_steps.cpp
void index_get_step(Case& c);
void index_put_step(Case& c);
void index_grad_step(Case& c);
void rows_step(Case& c);
void nonzero_step(Case& c);

// creation_step.cpp
void creation_step(Case& c);

// element_steps.cpp
void element_step(Case& c);
void unary_grad_step(Case& c);
void binary_grad_step(Case& c);

// reduce_steps.cpp
void reduce_step(Case& c);
void reduce_grad_step(Case& c);
void matmul_step(Case& c);

// layer_steps.cpp
void softmax_step(Case& c);
void layer_norm_step(Case& c);
void cross_entropy_step(Case& c);

/// The gradient of x, if element i of `dout` belongs to the one at `view.places[i]`, where `view`
/// is taken of a row-major x. Elements that no place names get 0.
Expected scattered_sum(const Case& c, const Variable& x, const Reference& view,
                       const Reference& dout);

}  // namespace stridemesh::command::cases
