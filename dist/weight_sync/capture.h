#pragma once

// The trainer's sources, turned into what its serving threads may read.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dist/execute/schedule.h>
#include <stridemesh/dist/transfer/quantize.h>

namespace stridemesh::detail {

/// x's geometry at x's address. It shares no handle with x, and does not keep its memory alive.
DenseTensor stand_in_for(const DenseTensor& x);
/// Moves a stand-in and its views, so that its first element is at `address`.
void point_at(const DenseTensor& stand_in, std::byte* address);

/// All of this rank's published tensors but their memory. It has no context, and never changes.
struct Edition {
  std::int64_t number;
  std::vector<TransferEntry> entries;  ///< Their addresses only show which are tied.
  std::string listing;                 ///< Of all ranks' tensors, on rank 0.
};

/// One publish on one rank.
struct Offer {
  std::int64_t serial = 0;
  std::int64_t version = 0;
  std::shared_ptr<const Edition> edition{};
  std::vector<std::byte*> addresses{};  ///< For each entry.
  std::vector<Storage> memory{};        ///< Of a snapshot, for each device.
};

/// Makes the offers of one edition. Only the trainer's own thread uses it.
class Capture {
 public:
  /// All ranks call it together, and throw if the sources do not fit together.
  Capture(std::string_view op, const Context& context, const TransferSide& sources,
          const QuantizeRules& rules, bool is_live, std::int64_t edition_number);

  const std::shared_ptr<const Edition>& edition() const { return edition_; }

  /// Points the plan at the current memory of `sources`. Returns false if more than that differs.
  bool follow(std::string_view op, const TransferSide& sources, bool are_new);

  /// The memory of one snapshot. Of live weights, that has only the quantized ones.
  std::vector<Storage> allocate() const;
  /// All ranks call it together. It sets the offer's addresses, and quantizes into its memory.
  void begin_fill(Offer& offer);
  /// Copies the other sources, and waits for the device. It does not communicate.
  void finish_fill(std::string_view op);

 private:
  /// Where a tensor lies in a snapshot.
  struct Spot {
    std::size_t arena = 0;
    std::int64_t offset = 0;
  };

  bool has_same_geometry(const TransferSide& sources) const;
  void lay_out(std::vector<TransferEntry>& entries, const std::vector<bool>& is_quantized,
               const std::string& manifest);

  Context context_;
  bool is_live_;
  TransferSide sources_;    // Stand-ins.
  std::string manifest_;    // Theirs.
  bool has_moved_ = false;  // Since the manifest was last found to hold.
  std::optional<Quantizer> quantizer_;
  std::shared_ptr<const Edition> edition_;
  std::vector<Device> devices_;

  // For each entry of the edition.
  std::vector<DenseTensor> published_;
  std::vector<std::optional<Spot>> spots_;  // None for live weights.

  std::vector<std::pair<Device, std::int64_t>> arenas_;
  std::vector<DenseTensor> quantized_;
  std::unique_ptr<Schedule> copies_;
};

}  // namespace stridemesh::detail
