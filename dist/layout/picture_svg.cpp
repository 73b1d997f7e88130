// Coordinates are whole pixels, so the text depends on no locale. Labels hold no user's text, and
// need no escaping.

#include <algorithm>
#include <array>
#include <cmath>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/layout/owner_map.h>

namespace stridemesh::detail {
namespace {

constexpr int kLetterPixels = 8;  // The font's letters are a little narrower.
constexpr int kLinePixels = 18;
constexpr int kMarginPixels = 10;
constexpr int kWidestRowOfGrids = 900;

/// Light enough for black text. A rank has the same one in every picture.
constexpr auto kRankColours = std::to_array<std::string_view>(
    {"#a8cdf0", "#fbc98e", "#aedfa3", "#f5a9a9", "#cdb8ea", "#f3e58a", "#98dfd8", "#f5bde0",
     "#d5bfa5", "#cfd6dd", "#d3e88f"});

int pixels_of(std::string_view text) { return kLetterPixels * static_cast<int>(text.size()); }

std::string svg_text(int x, int y, std::string_view anchor, std::string_view text,
                     std::string_view more = "") {
  if (text.empty()) return "";
  return concat("<text x='", x, "' y='", y, "' dy='.35em' text-anchor='", anchor, "'", more, ">",
                text, "</text>\n");
}

/// The sizes that all grids of a picture share. Blocks are to scale where their labels allow it.
class SvgGrids {
 public:
  explicit SvgGrids(const OwnerMap& map) : map_(map) {
    const std::int64_t longest = std::max(drawn_length(map.rows), drawn_length(map.columns));
    shows_elements_ = longest <= 32;
    const double room = map.grids.size() > 1 ? 200 : 400;
    const double scale = std::min(28.0, room / static_cast<double>(longest));
    const auto scaled = [scale](Range block) {
      return static_cast<int>(std::lround(scale * static_cast<double>(block.size())));
    };
    int labels = 0;
    for (std::size_t i = 0; i < map.rows.blocks.size(); ++i) {
      labels = std::max(labels, pixels_of(map.rows.label(i)));
    }
    xs_ = {map.rows.dim < 0 ? 0 : kLinePixels + labels + 6};
    for (std::size_t j = 0; j < map.columns.blocks.size(); ++j) {
      int least = pixels_of(map.columns.label(j));
      for (const DrawnGrid& grid : map.grids) {
        for (const auto& row : grid.rows) least = std::max(least, pixels_of(row[j].owners));
      }
      xs_.push_back(xs_.back() + std::max(least + 4, scaled(map.columns.blocks[j])));
    }
    ys_ = {kLinePixels * ((map.grids.size() > 1 ? 1 : 0) + (map.columns.dim < 0 ? 0 : 2))};
    for (const Range& block : map.rows.blocks) {
      ys_.push_back(ys_.back() + std::max(kLinePixels + 6, scaled(block)));
    }
  }

  int width() const {
    int pixels = std::max(xs_.back(), xs_.front() + pixels_of(map_.columns.title()));
    for (const DrawnGrid& grid : map_.grids) pixels = std::max(pixels, pixels_of(grid.title));
    return pixels;
  }
  int height() const { return ys_.back(); }

  std::string draw(const DrawnGrid& grid) const {
    std::string svg = svg_text(0, kLinePixels / 2, "start", grid.title, " font-weight='bold'");
    svg += axes();
    for (std::size_t i = 0; i < grid.rows.size(); ++i) {
      for (std::size_t j = 0; j < grid.rows[i].size(); ++j) svg += block(grid.rows[i][j], i, j);
    }
    return svg;
  }

 private:
  static std::int64_t drawn_length(const DrawnDim& dim) {
    std::int64_t length = 0;
    for (const Range& block : dim.blocks) length += block.size();
    return length;
  }

  static int middle(const std::vector<int>& edges, std::size_t i) {
    return (edges[i] + edges[i + 1]) / 2;
  }

  std::string axes() const {
    constexpr std::string_view kGrey = " fill='#555'";
    const int top = ys_.front();
    const int half = kLinePixels / 2;
    const int centre = (top + ys_.back()) / 2;
    std::string svg = svg_text((xs_.front() + xs_.back()) / 2, top - 3 * half, "middle",
                               map_.columns.title(), kGrey);
    svg += svg_text(-centre, half, "middle", map_.rows.title(),
                    concat(kGrey, " transform='rotate(-90)'"));
    for (std::size_t j = 0; j + 1 < xs_.size(); ++j) {
      svg += svg_text(middle(xs_, j), top - half, "middle", map_.columns.label(j), kGrey);
    }
    for (std::size_t i = 0; i + 1 < ys_.size(); ++i) {
      svg += svg_text(xs_.front() - 6, middle(ys_, i), "end", map_.rows.label(i), kGrey);
    }
    return svg;
  }

  std::string block(const DrawnBlock& drawn, std::size_t i, std::size_t j) const {
    const int wide = xs_[j + 1] - xs_[j];
    const int high = ys_[i + 1] - ys_[i];
    std::string svg;
    if (drawn.first_rank >= 0) {
      svg = concat("<rect x='", xs_[j], "' y='", ys_[i], "' width='", wide, "' height='", high,
                   "' fill='", kRankColours[drawn.first_rank % kRankColours.size()],
                   "' stroke='#333'", map_.is_partial ? " stroke-dasharray='4 3'" : "", "/>\n");
      std::string lines;
      const std::int64_t columns = shows_elements_ ? map_.columns.blocks[j].size() : 1;
      const std::int64_t rows = shows_elements_ ? map_.rows.blocks[i].size() : 1;
      for (std::int64_t k = 1; k < columns; ++k) {
        lines += concat("M", xs_[j] + wide * k / columns, " ", ys_[i] + 1, "v", high - 2);
      }
      for (std::int64_t k = 1; k < rows; ++k) {
        lines += concat("M", xs_[j] + 1, " ", ys_[i] + high * k / rows, "h", wide - 2);
      }
      if (!lines.empty()) svg += concat("<path d='", lines, "' stroke='#fff' opacity='.6'/>\n");
    }
    return svg + svg_text(middle(xs_, j), middle(ys_, i), "middle", drawn.owners,
                          drawn.first_rank >= 0 ? " font-weight='bold'" : "");
  }

  const OwnerMap& map_;
  bool shows_elements_ = false;
  std::vector<int> xs_;  // The edges of the columns,
  std::vector<int> ys_;  // and of the rows.
};

}  // namespace

std::string owners_as_svg(const OwnerMap& map) {
  const SvgGrids grids(map);
  const int step = grids.width() + 2 * kMarginPixels;
  const auto in_a_row = static_cast<std::size_t>(std::max(1, kWidestRowOfGrids / step));
  std::string body;
  int width = 0;
  int height = kMarginPixels;
  for (std::size_t k = 0; k < map.grids.size(); ++k) {
    const int left = static_cast<int>(k % in_a_row) * step;
    if (left == 0) height += grids.height() + kMarginPixels;
    body += concat("<g transform='translate(", left + kMarginPixels, " ",
                   height - grids.height() - kMarginPixels, ")'>\n", grids.draw(map.grids[k]),
                   "</g>\n");
    width = std::max(width, left + step);
  }
  for (const std::string& note : map.notes) {
    body += svg_text(kMarginPixels, height + kLinePixels / 2, "start", note, " fill='#555'");
    height += kLinePixels;
    width = std::max(width, pixels_of(note) + 2 * kMarginPixels);
  }
  if (!map.notes.empty()) height += kMarginPixels;
  // Its own background keeps it readable on a dark page.
  return concat("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
                "' viewBox='0 0 ", width, " ", height,
                "' font-family='monospace' font-size='12' fill='#111' role='img' "
                "aria-label='Which ranks hold which blocks of a tensor'>\n<rect width='",
                width, "' height='", height, "' fill='#fff'/>\n", body, "</svg>\n");
}

}  // namespace stridemesh::detail
