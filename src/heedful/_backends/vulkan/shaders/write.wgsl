// Put new rows into a cache, one texel for each invocation.
# from "texels.wgsl" import writable

{{ declare(WriteParams) }}

@group(0) @binding(0) var<uniform> params: WriteParams;
@group(0) @binding(1) var<storage> inputs: array<u32>;
{{ writable("keys", 3, keys) }}
{{ writable("values", 4, values) }}

const THREADS = {{ threads }};
const TEXELS = {{ [keys.texels, values.texels] | max }};

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) invocation: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let id = i32(invocation.y * grid.x * THREADS + invocation.x);
    let row = id / TEXELS;
    let texel = id % TEXELS;
    let seq_head = row / params.tokens;
    let token = row % params.tokens;
    if seq_head >= params.seq_heads {
        return;
    }
    let place = params.places_at + 2 * (seq_head / params.kv_heads);
    if token >= bitcast<i32>(inputs[place + 1]) {
        return;
    }
    let slot = bitcast<i32>(inputs[place]) + token;
# for name, layout in [("keys", keys), ("values", values)]
    if texel < {{ layout.texels }} {
        let at = params.{{ name }}_at + (row * {{ layout.texels }} + texel) * {{ layout.texel_words }};
        var words = vec4u();
#   for word in range(layout.texel_words)
        words[{{ word }}] = inputs[at + {{ word }}];
#   endfor
        write_{{ name }}(seq_head, slot, texel, words);
    }
# endfor
}
