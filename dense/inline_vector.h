#pragma once

#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

#include <boost/container/static_vector.hpp>

namespace stridemesh::detail {

/// A static_vector of a few numbers that is copied whole, spare room included. That takes a few
/// vector moves, where a copy of just the elements calls memmove, and a view makes a dozen copies.
template <class T, std::size_t kCapacity>
class InlineVector : public boost::container::static_vector<T, kCapacity> {
  static_assert(std::is_trivial_v<T>);
  using Base = boost::container::static_vector<T, kCapacity>;

 public:
  InlineVector() noexcept : Base() {}
  InlineVector(const InlineVector& other) noexcept : Base() { copy_bytes(other); }
  InlineVector& operator=(const InlineVector& other) noexcept {
    if (this != &other) copy_bytes(other);
    return *this;
  }
  ~InlineVector() = default;

  /// erase() and insert() by place, without their calls. The vector must have room.
  void erase_at(std::size_t place) {
    T carried = this->back();
    this->pop_back();
    for (std::size_t k = this->size(); k-- > place;) std::swap(carried, (*this)[k]);
  }
  void insert_at(std::size_t place, T value) {
    for (std::size_t k = place; k < this->size(); ++k) std::swap(value, (*this)[k]);
    this->push_back(value);
  }

 private:
  // A static_vector holds its size and its elements, and no pointer.
  void copy_bytes(const InlineVector& other) {
    std::memcpy(static_cast<void*>(this), &other, sizeof(InlineVector));  // NOLINT(bugprone-*)
  }
};

}  // namespace stridemesh::detail
