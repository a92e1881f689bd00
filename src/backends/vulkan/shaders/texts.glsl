// Packed texts, as attention_texts.comp lists them: core/attention_views.hpp's `Text`, and the number of the
// text's first tile. One more entry has the number of tiles.
struct Text {
  uint entry, first_query, queries, first_key, keys, first_tile;
};

layout(buffer_reference, buffer_reference_align = 4) buffer Texts { Text at[]; };
