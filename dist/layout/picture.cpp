#include <stridemesh/dense/error.h>
#include <stridemesh/dense/text_table.h>
#include <stridemesh/dist/layout/owner_map.h>
#include <stridemesh/dist/layout/picture.h>

namespace stridemesh {

std::string detail::owners_as_text(const OwnerMap& map) {
  std::string text;
  for (const DrawnGrid& grid : map.grids) {
    TextTable table;
    if (map.columns.dim >= 0) {
      table.push_back(
          {concat(map.rows.title(), map.rows.dim < 0 ? "" : " \\ ", map.columns.title())});
      for (std::size_t j = 0; j < map.columns.blocks.size(); ++j) {
        table.back().push_back(concat("| ", map.columns.label(j)));
      }
    }
    for (std::size_t i = 0; i < grid.rows.size(); ++i) {
      table.push_back({map.rows.dim < 0 ? "ranks" : map.rows.label(i)});
      for (const DrawnBlock& block : grid.rows[i])
        table.back().push_back(concat("| ", block.owners));
    }
    text += grid.title.empty() ? format_table(table)
                               : concat(grid.title, "\n", format_table(table, "  "));
  }
  for (const std::string& note : map.notes) text += concat(note, "\n");
  return text;
}

Picture draw(const DistAttr& attr) { return draw(LayoutSpec(attr)); }

Picture draw(const LayoutSpec& spec) {
  const detail::OwnerMap map = detail::map_owners(spec.formula());
  return {owners_as_text(map), owners_as_svg(map)};
}

}  // namespace stridemesh
