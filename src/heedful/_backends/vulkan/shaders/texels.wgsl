{# Where a texel lies, in either storage. Rows go by seq_head and then by slot. #}

# macro texel_type(layout)
{{- "u32" if layout.texel_words == 1 else "vec%du" % layout.texel_words -}}
# endmacro

# macro address(layout, fold)
# if layout.storage == "texture"
vec3((slot & ((1 << u32({{ fold }})) - 1)) * {{ layout.texels }} + texel, slot >> u32({{ fold }}), seq_head)
# else
(seq_head * params.capacity + slot) * {{ layout.texels }} + texel
# endif
# endmacro

# macro readable(name, binding, layout, fold="params.fold", base="0")
# if layout.storage == "texture"
@group(0) @binding({{ binding }}) var {{ name }}: texture_3d<u32>;

fn texel_of_{{ name }}(seq_head: i32, slot: i32, texel: i32) -> vec4u {
    return textureLoad({{ name }}, {{ address(layout, fold) }}, 0);
}
# else
@group(0) @binding({{ binding }}) var<storage> {{ name }}: array<{{ texel_type(layout) }}>;

fn texel_of_{{ name }}(seq_head: i32, slot: i32, texel: i32) -> vec4u {
    return vec4({{ name }}[{{ base }} + {{ address(layout, fold) }}]{{ ", 0u" * (4 - layout.texel_words) }});
}
# endif
# endmacro

# macro writable(name, binding, layout)
# if layout.storage == "texture"
@group(0) @binding({{ binding }}) var {{ name }}: texture_storage_3d<{{ layout.texel_format }}, write>;

fn write_{{ name }}(seq_head: i32, slot: i32, texel: i32, words: vec4u) {
    textureStore({{ name }}, {{ address(layout, "params.fold") }}, words);
}
# else
@group(0) @binding({{ binding }}) var<storage, read_write> {{ name }}: array<{{ texel_type(layout) }}>;

fn write_{{ name }}(seq_head: i32, slot: i32, texel: i32, words: vec4u) {
    {{ name }}[{{ address(layout, "params.fold") }}] = words.{{ "xyzw"[:layout.texel_words] }};
}
# endif
# endmacro
