// One row's weights, for debugging. Each invocation owns whole vectors of four keys.
# include "softmax.wgsl"
# include "stored.wgsl"
# include "scores.wgsl"

const THREADS = {{ config.threads }};

var<workgroup> by_thread: array<vec2f, THREADS>;

fn padded(length: i32) -> i32 {
    return (length + 3) / 4 * 4;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) invocation: u32) {
    let thread = i32(invocation);
    let id = params.first_workgroup + i32(workgroup.x);
    let seq_head = id / params.tiles;
    let seq = seqlens_of(seq_head);
    let row = row_of(seq, seq_head, id % params.tiles);
    let index = row_index(seq_head, id % params.tiles);
    let quads = padded(params.longest) / 4;
    let start = (index / params.tokens * padded(params.tokens) + index % params.tokens) * (quads + 1);

    var own = no_keys();
    for (var quad = thread; quad < quads; quad += THREADS) {
        var products = vec4f();
        for (var octet = 0; octet < KEY_OCTETS && 4 * quad < seq.length; octet++) {
            let query = query_octet(index, octet);
# for key in range(4)
            let key_{{ key }} = expand_keys(fetch_keys(params.first_seq_head + seq_head, slot_of(seq, 4 * quad + {{ key }}), octet));
# endfor
            let low = transpose(mat4x4f(key_0[0], key_1[0], key_2[0], key_3[0]));
            let high = transpose(mat4x4f(key_0[1], key_1[1], key_2[1], key_3[1]));
            products += add_product(add_product(vec4f(), low, query[0]), high, query[1]);
        }
        let scores = scores_of(row, 4 * quad, products);
        results[start + quad] = scores;
        let row_max = max(own.row_max, highest(scores));
        own = join(own, Part(vec4f(), row_max, sum_of(exp(scores - row_max))));
    }
    by_thread[thread] = vec2(own.row_max, own.row_sum);
    workgroupBarrier();

    var whole = no_keys();
    for (var other = 0; other < THREADS; other++) {
        whole = join(whole, Part(vec4f(), by_thread[other].x, by_thread[other].y));
    }
    whole = with_sink(index, whole);
    for (var quad = thread; quad < quads; quad += THREADS) {
        results[start + quad] = normalised(exp(results[start + quad] - whole.row_max), whole);
    }
    if thread == 0 {
        results[start + quads] = vec4(log_sum_exp(whole));
    }
}
