// Stored rows, an octet at a time. Fetching is apart from expanding, so that many loads can be in
// flight in few registers.
# from "texels.wgsl" import readable

alias Octet = mat2x4f;

struct Fetched { body: vec4u, rest: vec4u }

fn pair_from_float16(word: u32) -> vec2f {
# if flushes_subnormals
    let halves = vec2(word & 0xffffu, word >> 16u);
    let small = vec2f(halves & vec2(0x3ffu)) * select(vec2(0x1p-24f), vec2(-0x1p-24f), halves > vec2(0x7fffu));
    return select(unpack2x16float(word), small, (halves & vec2(0x7c00u)) == vec2u());
# else
    return unpack2x16float(word);
# endif
}

fn pair_from_bfloat16(word: u32) -> vec2f {
    return bitcast<vec2f>(vec2(word << 16u, word & 0xffff0000u));
}

fn four_int8(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn four_int4(word: u32) -> vec4f {
    return vec4f((vec4(word) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u));
}

fn four_fp8(word: u32) -> vec4f {
    let bytes = vec4(word) >> vec4(0u, 8u, 16u, 24u);
    let size = bytes & vec4(0x7fu);
    let normal = select((size + (120u << 3u)) << vec4(20u), vec4(0x7fc00000u), size == vec4(0x7fu));
    let bits = select(normal, bitcast<vec4u>(vec4f(size) * 0x1p-9f), size < vec4(8u));
    return bitcast<vec4f>(bits | (bytes & vec4(0x80u)) << vec4(24u));
}

// To nearest, ties to even. WGSL's own conversions may round either way.
fn without_low_bits(x: vec4f, count: u32) -> vec4f {
    let bits = bitcast<vec4u>(x);
    let low = (1u << count) - 1u;
    let rounded = (bits + (low >> 1u) + ((bits >> vec4(count)) & vec4(1u))) & vec4(~low);
    return bitcast<vec4f>(select(rounded, bits, (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u)));
}

# macro rows(name, layout)
# set has_centres = is_centred and name == "keys"
fn fetch_{{ name }}(seq_head: i32, slot: i32, octet: i32) -> Fetched {
# if layout.code
    let pair = {{ layout.body_texels }} + octet / {{ layout.body_texels // layout.groups }} * {{ layout.pair_texels }};
    var rest = texel_of_{{ name }}(seq_head, slot, pair);
#   if layout.pair_texels == 2
    rest.y = texel_of_{{ name }}(seq_head, slot, pair + 1).x;
#   endif
#   if has_centres
    let entry = (seq_head - params.first_seq_head) * {{ EXACT_KEYS + 1 }} + min(slot, {{ EXACT_KEYS }});
    rest.z = u32(entry * KEY_OCTETS + octet);
#   endif
    return Fetched(texel_of_{{ name }}(seq_head, slot, octet), rest);
# elif layout.dtype == "float32"
    return Fetched(texel_of_{{ name }}(seq_head, slot, 2 * octet), texel_of_{{ name }}(seq_head, slot, 2 * octet + 1));
# else
    return Fetched(texel_of_{{ name }}(seq_head, slot, octet), vec4u());
# endif
}

fn expand_{{ name }}(fetched: Fetched) -> Octet {
    let body = fetched.body;
# if layout.code
#   if layout.dtype == "float32"
    let pair = bitcast<vec2f>(fetched.rest.xy);
#   else
    let pair = pair_from_{{ layout.dtype }}(fetched.rest.x);
#   endif
    var octet = Octet(four_{{ layout.code }}(body.x), four_{{ layout.code }}({{ "body.x >> 16u" if layout.code == "int4" else "body.y" }}));
#   for half in range(2)
#     if layout.dtype == "float16"
    octet[{{ half }}] = fma(octet[{{ half }}], pair.xxxx, pair.yyyy);
#     else
    // Halved, since the product alone may overflow.
    octet[{{ half }}] = fma(octet[{{ half }}], pair.xxxx * 0.5, pair.yyyy * 0.5) * opaque(2.0);
#     endif
#     for dtype in [layout.dtype, layouts.queries.dtype] | unique if dtype != "float32"
    octet[{{ half }}] = without_low_bits(octet[{{ half }}], {{ 13 if dtype == "float16" else 16 }}u);
#     endfor
#   endfor
#   if has_centres
    if pair.x < 0.0 {
        octet += centre_octet(i32(fetched.rest.z));
#     for half in range(2) if layout.dtype != "float32"
        octet[{{ half }}] = without_low_bits(octet[{{ half }}], {{ 13 if layout.dtype == "float16" else 16 }}u);
#     endfor
    }
#   endif
    return octet;
# elif layout.dtype == "float32"
    return Octet(bitcast<vec4f>(body), bitcast<vec4f>(fetched.rest));
# else
    return Octet(
        vec4(pair_from_{{ layout.dtype }}(body.x), pair_from_{{ layout.dtype }}(body.y)),
        vec4(pair_from_{{ layout.dtype }}(body.z), pair_from_{{ layout.dtype }}(body.w)),
    );
# endif
}
# endmacro

// The same number, which a compiler cannot know.
fn opaque(x: f32) -> f32 {
    return select(x, 0.0, params.seq_heads < 0);
}

{{ readable("queries", 2, layouts.queries, "params.query_fold", "params.queries_at / 4") }}
{{ readable("keys", 3, layouts.keys) }}
{{ readable("values", 4, layouts.values) }}
# for name in layouts._fields
{{ rows(name, layouts[name]) }}
# endfor

const KEY_OCTETS = {{ layouts.keys.octets }};
const VALUE_OCTETS = {{ layouts.values.octets }};
const VECTORS = 2 * VALUE_OCTETS;

fn query_octet(row: i32, octet: i32) -> Octet {
    return expand_queries(fetch_queries(0, row, octet));
}

# if is_centred
fn centre_octet(number: i32) -> Octet {
#   set words = 8 if layouts.queries.dtype == "float32" else 4
    let at = params.centres_at + {{ words }} * number;
    let body = vec4(inputs[at], inputs[at + 1], inputs[at + 2], inputs[at + 3]);
#   if words == 8
    return expand_queries(Fetched(body, vec4(inputs[at + 4], inputs[at + 5], inputs[at + 6], inputs[at + 7])));
#   else
    return expand_queries(Fetched(body, vec4u()));
#   endif
}
# endif

// A key past the length reads as the last one, so whatever lies there is never touched.
fn slot_of(seq: Seqlens, key: i32) -> i32 {
    return seq.start + min(key, max(seq.length - 1, 0));
}

// `sum + vectors * factors`, in 16 multiply-adds.
fn add_product(sum: vec4f, vectors: mat4x4f, factors: vec4f) -> vec4f {
    let half = fma(vectors[1], factors.yyyy, fma(vectors[0], factors.xxxx, sum));
    return fma(vectors[3], factors.wwww, fma(vectors[2], factors.zzzz, half));
}
