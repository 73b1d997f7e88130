#include <algorithm>
#include <cstring>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/pickle.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kLongestPickle = 500'000'000;
constexpr int kDeepestPickle = 64;
constexpr std::size_t kWorkPerByte = 64;
constexpr std::size_t kFreeWork = 16 << 10;

/// Those of protocols 2 to 5, by their names in Python's pickletools.
enum class Opcode : std::uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  newobj,
  tuple1 = 0x85,
  tuple2,
  tuple3,
  newtrue,
  newfalse,
  long1,
  long4,
  short_binunicode,
  binunicode8,
  binbytes8,
  empty_set,
  additems,
  frozenset,
  newobj_ex,
  stack_global,
  memoize,
  frame,
  bytearray8,
};

/// Protocol 2 spells modules as Python 2 did.
std::string_view module_of(const Pickled& global) {
  const std::string_view module = global.items[0]->text;
  if (module == "copy_reg") return "copyreg";
  return module == "__builtin__" ? "builtins" : module;
}

}  // namespace

std::string_view Pickled::name_in(std::string_view module) const {
  return kind == Kind::global && module_of(*this) == module ? items[1]->text : "";
}

std::string_view Pickled::maker_in(std::string_view module) const {
  return kind == Kind::object ? items[0]->name_in(module) : "";
}

std::string Pickled::type_name() const {
  constexpr std::size_t kLongest = 200;
  const Pickled* type = kind == Kind::object ? items[0] : this;
  if (maker_in("copyreg") == "_reconstructor" && !items[1]->items.empty()) {
    type = items[1]->items[0];
  }
  if (type->kind != Kind::global) return "builtins.object";
  return printable(
      concat(module_of(*type).substr(0, kLongest), ".", type->items[1]->text.substr(0, kLongest)));
}

const DTypeInfo* Pickled::dtype() const { return find_dtype(&DTypeInfo::name, name_in("torch")); }

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, std::string_view text) : pickle_(pickle), text_(text), rest_(text) {}

  void run() {
    for (Opcode code = next_opcode(); code != Opcode::stop; code = next_opcode()) step(code);
    pickle_.root_ = pop();
    pickle_.size_ = position();
  }

 private:
  using Kind = Pickled::Kind;
  using Items = std::vector<const Pickled*>;

  void step(Opcode code) {
    switch (code) {
      case Opcode::proto:
        return require(number(1) <= 5, "a protocol after 5");
      case Opcode::frame:
        return static_cast<void>(take(8));
      case Opcode::mark:
        return marks_.push_back(stack_.size());
      case Opcode::pop:
        return static_cast<void>(pop());
      case Opcode::pop_mark:
        return static_cast<void>(pop_to_mark());
      case Opcode::none:
        return stack_.push_back(none_);
      case Opcode::newtrue:
        return push({Kind::boolean, 1});
      case Opcode::newfalse:
        return push({Kind::boolean, 0});
      case Opcode::binint:
        return push_integer(take(4));
      case Opcode::binint1:
        return push({Kind::integer, static_cast<std::int64_t>(number(1))});
      case Opcode::binint2:
        return push({Kind::integer, static_cast<std::int64_t>(number(2))});
      case Opcode::long1:
        return push_integer(take(number(1)));
      case Opcode::long4:
        return push_integer(take(number(4)));
      case Opcode::binfloat:
        return push({Kind::real, static_cast<std::int64_t>(__builtin_bswap64(number(8)))});
      case Opcode::short_binstring:
      case Opcode::short_binunicode:
        return push_text(Kind::string, take(number(1)));
      case Opcode::binstring:
      case Opcode::binunicode:
        return push_text(Kind::string, take(number(4)));
      case Opcode::binunicode8:
        return push_text(Kind::string, take(number(8)));
      case Opcode::short_binbytes:
        return push_text(Kind::bytes, take(number(1)));
      case Opcode::binbytes:
        return push_text(Kind::bytes, take(number(4)));
      case Opcode::binbytes8:
      case Opcode::bytearray8:
        return push_text(Kind::bytes, take(number(8)));
      case Opcode::empty_tuple:
        return push({Kind::tuple});
      case Opcode::empty_list:
        return push({Kind::list});
      case Opcode::empty_dict:
        return push({Kind::dict});
      case Opcode::empty_set:
        return push({Kind::set});
      case Opcode::tuple1:
        return push_items(Kind::tuple, pop_last(1));
      case Opcode::tuple2:
        return push_items(Kind::tuple, pop_last(2));
      case Opcode::tuple3:
        return push_items(Kind::tuple, pop_last(3));
      case Opcode::tuple:
        return push_items(Kind::tuple, pop_to_mark());
      case Opcode::frozenset:
        return push_items(Kind::set, pop_to_mark());
      case Opcode::append:
        return extend(Kind::list, pop_last(1));
      case Opcode::appends:
        return extend(Kind::list, pop_to_mark());
      case Opcode::setitem:
        return extend(Kind::dict, pop_last(2));
      case Opcode::setitems:
        return extend(Kind::dict, pop_to_mark());
      case Opcode::additems:
        return extend(Kind::set, pop_to_mark());
      case Opcode::global:
        push_line();
        push_line();
        return push_global();
      case Opcode::stack_global:
        return push_global();
      case Opcode::newobj_ex:
        pop();
        [[fallthrough]];
      case Opcode::newobj:
      case Opcode::reduce:
        return push_call();
      case Opcode::build:
        return set_state(pop());
      case Opcode::binpersid:
        return push_items(Kind::persistent, pop_last(1));
      case Opcode::binput:
        return remember(number(1));
      case Opcode::long_binput:
        return remember(number(4));
      case Opcode::memoize:
        return remember(memo_.size());
      case Opcode::binget:
        return recall(number(1));
      case Opcode::long_binget:
        return recall(number(4));
      default:
        require(false, concat("the unknown opcode ", static_cast<int>(code)));
    }
  }

  std::size_t position() const { return text_.size() - rest_.size(); }
  void require(bool holds, std::string_view flaw) const {
    if (!holds) pickle_.file_.fail("the pickle has ", flaw, " before its byte ", position());
  }

  std::string_view take(std::size_t bytes) {
    if (bytes > rest_.size()) pickle_.file_.fail("the pickle is cut off or corrupt");
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }
  std::uint64_t number(std::size_t bytes) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }
  Opcode next_opcode() { return static_cast<Opcode>(number(1)); }

  void push(Pickled value) { stack_.push_back(&pickle_.values_.emplace_back(std::move(value))); }
  void push_text(Kind kind, std::string_view text) { push({kind, 0, text}); }
  void push_items(Kind kind, Items items) { push({kind, 0, {}, std::move(items)}); }
  void push_line() {
    push_text(Kind::string, take(rest_.find('\n')));
    take(1);
  }
  void push_integer(std::string_view bytes) {
    if (bytes.size() > 8) return push_text(Kind::big_integer, bytes);
    std::int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    push({Kind::integer, value});
  }
  void push_global() {
    Items names = pop_last(2);
    require(names[0]->kind == Kind::string && names[1]->kind == Kind::string,
            "a name that is no string");
    push_items(Kind::global, std::move(names));
  }

  void require_stack(std::size_t count) const {
    require(stack_.size() - (marks_.empty() ? 0 : marks_.back()) >= count, "too few values");
  }
  Pickled* top() const {
    require_stack(1);
    return stack_.back();
  }
  Pickled* pop() {
    Pickled* const value = top();
    stack_.pop_back();
    return value;
  }
  Items pop_last(std::size_t count) {
    require_stack(count);
    Items items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  Items pop_to_mark() {
    require(!marks_.empty(), "no mark");
    Items items = pop_last(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  /// The items of an object of an unknown class are dropped.
  void extend(Kind kind, const Items& items) {
    Pickled& target = *top();
    if (target.kind == Kind::object) return;
    require(target.kind == kind && (kind != Kind::dict || items.size() % 2 == 0),
            "items that do not fit their container");
    target.items.insert(target.items.end(), items.begin(), items.end());
  }
  void set_state(const Pickled* state) {
    if (top()->kind == Kind::object) top()->items[2] = state;
  }

  void remember(std::size_t key) {
    require(key <= position(), "a reference out of order");
    memo_.resize(std::max(memo_.size(), key + 1));
    memo_[key] = top();
  }
  void recall(std::size_t key) {
    require(key < memo_.size() && memo_[key] != nullptr, "a reference to nothing");
    stack_.push_back(memo_[key]);
  }

  /// The calls by which Python pickles plain containers become those containers.
  void push_call() {
    const Pickled& arguments = *pop();
    const Pickled& maker = *pop();
    require(arguments.kind == Kind::tuple, "arguments that are no tuple");
    const Pickled& first = arguments.items.empty() ? *none_ : *arguments.items[0];
    const std::string_view collection = maker.name_in("collections");
    const std::string_view builtin = maker.name_in("builtins");
    const auto push_copy = [&](Kind kind) {
      pickle_.spend(sizeof(void*) * first.items.size());
      push_items(kind, first.items);
    };
    if (collection == "OrderedDict" && first.kind == Kind::list) {  // As Python 2 wrote it.
      Items items;
      pickle_.spend(2 * sizeof(void*) * first.items.size());
      for (const Pickled* pair : first.items) {
        for (const std::size_t k : {0, 1}) items.push_back(&pickle_.item(*pair, k, "a dict"));
      }
      push_items(Kind::dict, std::move(items));
    } else if (collection == "OrderedDict" || collection == "defaultdict") {
      push({Kind::dict});
    } else if (collection == "Counter" && first.kind == Kind::dict) {
      push_copy(Kind::counter);
    } else if ((builtin == "set" || builtin == "frozenset") && first.is_sequence()) {
      push_copy(Kind::set);
    } else if (maker.name_in("torch") == "Size" && first.is_sequence()) {
      push_copy(Kind::tuple);
    } else if (builtin == "bytes" && arguments.items.empty()) {
      push({Kind::bytes});
    } else if (maker.name_in("_codecs") == "encode" && first.kind == Kind::string &&
               arguments.items.back()->text == "latin1") {
      push_text(Kind::latin1, first.text);
    } else {
      push_items(Kind::object, {&maker, &arguments, none_});
    }
  }

  Pickle& pickle_;
  std::string_view text_;
  std::string_view rest_;
  Pickled* none_ = &pickle_.values_.emplace_back();
  std::vector<Pickled*> stack_;
  std::vector<std::size_t> marks_;  // Sizes that the stack has had.
  std::vector<Pickled*> memo_;
};

Pickle::Pickle(const File& file, std::string_view text) : file_(file), size_(text.size()) {
  Machine(*this, text).run();
}

void Pickle::spend(std::size_t work) {
  spent_ += work;
  if (spent_ <= kFreeWork + kWorkPerByte * size_) return;
  file_.fail("the pickle's shared references expand to over ", kWorkPerByte, " times its size");
}

void Pickle::check_depth(int depth) const {
  if (depth <= kDeepestPickle) return;
  file_.fail("the pickle contains itself, or is nested over ", kDeepestPickle, " levels deep");
}

const Pickled& Pickle::item(const Pickled& sequence, std::size_t index,
                            std::string_view what) const {
  if (!sequence.is_sequence() || index >= sequence.items.size()) refuse(what);
  return *sequence.items[index];
}

std::int64_t Pickle::count(const Pickled& value, std::string_view what) const {
  if (value.kind != Pickled::Kind::integer || value.number < 0) refuse(what);
  return value.number;
}

Dims Pickle::dims(const Pickled& value, std::string_view what) const {
  if (!value.is_sequence()) refuse(what);
  if (value.items.size() > kMaxDims) file_.fail(what, " has over ", kMaxDims, " dims");
  Dims sizes;
  for (const Pickled* size : value.items) sizes.push_back(count(*size, what));
  return sizes;
}

std::string_view Pickle::string(const Pickled& value, std::string_view what) {
  spend(value.text.size());
  if (value.kind != Pickled::Kind::string || !is_utf8(value.text)) refuse(what);
  return value.text;
}

void Pickle::refuse(std::string_view what) const {
  file_.fail("the pickle does not describe ", what, " as PyTorch does");
}

std::string read_pickle_text(const File& file, std::int64_t offset, std::int64_t bytes) {
  if (bytes > kLongestPickle) {
    file.fail("the pickle has ", bytes, " bytes; the limit is ", kLongestPickle);
  }
  return file.read_text(offset, bytes);
}

}  // namespace stridemesh::detail
