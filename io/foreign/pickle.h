#pragma once

// Note [Pickles]
//
// A pickle is a program that imports and calls whatever it names. This reader imports and calls
// nothing: a name stays text, and a call becomes a record of what would be called with what. It
// does not recurse. The result is a graph, in which shared references can stand for exponentially
// much, or for a cycle. So whoever walks it calls spend() and check_depth().

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/dtype.h>
#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {

struct Pickled {
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    big_integer,  ///< `text` has its bytes, from the lowest.
    real,         ///< `number` has its bits.
    string,
    bytes,
    latin1,  ///< Bytes, as the UTF-8 of a character for each.
    tuple,
    list,
    set,
    dict,        ///< `items` are keys and values in turn.
    counter,     ///< The same.
    global,      ///< `items` are the module and the name.
    object,      ///< `items` are what would be called, its arguments and the state.
    persistent,  ///< `items` is the id.
  };

  Kind kind = Kind::none;
  std::int64_t number = 0;
  std::string_view text{};
  std::vector<const Pickled*> items{};

  bool is_sequence() const { return kind == Kind::tuple || kind == Kind::list; }
  bool is_mapping() const { return kind == Kind::dict || kind == Kind::counter; }
  /// The name of a global of `module`, and otherwise nothing.
  std::string_view name_in(std::string_view module) const;
  /// The same for the class or function that would make an object.
  std::string_view maker_in(std::string_view module) const;
  /// Such as "argparse.Namespace", for a global or an object. It is printable and short.
  std::string type_name() const;
  /// Null unless it is a dtype of PyTorch's that stridemesh has.
  const DTypeInfo* dtype() const;
};

class Pickle {
 public:
  /// Reads the pickle at the start of `text`, which outlives this. Errors name `file`.
  Pickle(const File& file, std::string_view text);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const File& file() const { return file_; }
  const Pickled& root() const { return *root_; }
  /// All that it has made.
  const std::deque<Pickled>& values() const { return values_; }
  /// How much of the text it takes up.
  std::size_t size() const { return size_; }

  /// Counts steps or bytes of work, and refuses more than is in proportion to the size.
  void spend(std::size_t work);
  void check_depth(int depth) const;

  // These refuse a value of another kind. Errors call it `what`.
  const Pickled& item(const Pickled& sequence, std::size_t index, std::string_view what) const;
  std::int64_t count(const Pickled& value, std::string_view what) const;
  Dims dims(const Pickled& value, std::string_view what) const;
  /// Always UTF-8.
  std::string_view string(const Pickled& value, std::string_view what);
  [[noreturn]] void refuse(std::string_view what) const;

 private:
  class Machine;

  const File& file_;
  std::deque<Pickled> values_;
  const Pickled* root_ = nullptr;
  std::size_t size_;
  std::size_t spent_ = 0;
};

/// Those bytes of the file. Refuses more than a pickle may have.
std::string read_pickle_text(const File& file, std::int64_t offset, std::int64_t bytes);

}  // namespace stridemesh::detail
