// A few rows, such as a GQA group, against one part of their keys, which are read once for all.
//
// A team has one invocation for each octet of a row. It takes a few quads of each block's keys, and
// keeps a softmax of its own. Keys and values go from memory straight to registers.
# include "softmax.wgsl"
# include "stored.wgsl"
# include "scores.wgsl"

# set rows = range(config.rows)
# set quads = range(config.quads)

const ROWS = {{ config.rows }};
const THREADS = {{ config.threads }};
const LANES = {{ config.lanes(layouts) }};
const TEAMS = THREADS / LANES;
const QUADS = TEAMS * {{ config.quads }};
const FOLDED = {{ 2 ** config.shuffles }};  // so many lanes add their products within a subgroup
const TERMS = LANES / FOLDED;
const PITCH = TERMS | 1;

// The terms of each quad's products with each row; at the end, each team's sums.
var<workgroup> terms: array<vec4f, {{ config.term_vectors(layouts) }}>;
var<workgroup> scores: array<vec4f, QUADS * ROWS>;

// Past the walk's end every load is of the last key, which costs next to nothing.
fn first_key_at(seq: Seqlens, walk: Walk, step: i32) -> i32 {
    return select(seq.length, block_at(walk, step) * 4 * QUADS, step < walk.stop);
}

# macro fetch(declaration, name, first_key)
#   for n in quads
#     for key in range(4)
    {{ declaration }} {{ name }}_{{ n }}_{{ key }} = fetch_{{ name }}(stored_seq_head, slot_of(seq, {{ first_key }} + 4 * (team + {{ n }} * TEAMS) + {{ key }}), {{ name[:-1] }}_octet);
#     endfor
#   endfor
# endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) invocation: u32) {
    let thread = i32(invocation % THREADS);  // the remainder tells a compiler its range
    let lane = thread % LANES;
    let team = thread / LANES;
    let key_octet = min(lane, KEY_OCTETS - 1);
    let value_octet = min(lane, VALUE_OCTETS - 1);

    // Tiles that read the same keys run side by side.
    let id = params.first_workgroup + i32(workgroup.x);
    let first_row = id % params.tiles * ROWS;
    let part = id / params.tiles % params.parts;
    let seq_head = id / params.tiles / params.parts;
    let stored_seq_head = params.first_seq_head + seq_head;
    let seq = seqlens_of(seq_head);
    let walk = walk_of(seq, seq_head, first_row, ROWS, part, 4 * QUADS);
    let row = row_of(seq, seq_head, first_row + thread % ROWS);

# for r in rows
    let query_{{ r }} = query_octet(row_index(seq_head, first_row + {{ r }}), key_octet);
    var row_max_{{ r }} = LOWEST;
    var row_sum_{{ r }} = 0.0;
    var sums_{{ r }} = Octet();
# endfor

    // A block's keys are fetched as soon as those before are used up, and so are its values.
    // Loads are then always in flight, and no compiler can put them off until their use.
    var first_key = first_key_at(seq, walk, walk.first);
{{ fetch("var", "keys", "first_key") }}
{{ fetch("var", "values", "first_key") }}
    for (var step = walk.first; step < walk.stop; step++) {
        let next_key = first_key_at(seq, walk, step + 1);

        // Each lane's terms of the products.
# for n in quads
        {
#   for key in range(4)
            let key_{{ key }} = expand_keys(keys_{{ n }}_{{ key }});
#   endfor
            let low = transpose(mat4x4f(key_0[0], key_1[0], key_2[0], key_3[0]));
            let high = transpose(mat4x4f(key_0[1], key_1[1], key_2[1], key_3[1]));
#   for r in rows
            var term_{{ r }} = add_product(add_product(vec4f(), low, query_{{ r }}[0]), high, query_{{ r }}[1]);
#     if layouts.keys.octets < config.lanes(layouts)
            term_{{ r }} = select(vec4f(), term_{{ r }}, lane < KEY_OCTETS);
#     endif
#     for shuffle in range(config.shuffles)
            term_{{ r }} += subgroupShuffleXor(term_{{ r }}, {{ 2 ** shuffle }}u);
#     endfor
#   endfor
            if lane % FOLDED == 0 {
#   for r in rows
                terms[((team + {{ n }} * TEAMS) * ROWS + {{ r }}) * PITCH + lane / FOLDED] = term_{{ r }};
#   endfor
            }
        }
# endfor
{{ fetch("", "keys", "next_key") }}
        workgroupBarrier();

        // The scores, each quad of each row by one invocation.
        for (var at = thread; at < QUADS * ROWS; at += THREADS) {
            var products = vec4f();
# for term in range(config.lanes(layouts) // 2 ** config.shuffles)
            products += terms[at * PITCH + {{ term }}];
# endfor
            scores[at] = scores_of(row, first_key + 4 * (at / ROWS), products);
        }
        workgroupBarrier();

        // The team's weights, times its values.
# for n in quads
        {
#   for key in range(4)
            let value_{{ key }} = expand_values(values_{{ n }}_{{ key }});
#   endfor
            let low = mat4x4f(value_0[0], value_1[0], value_2[0], value_3[0]);
            let high = mat4x4f(value_0[1], value_1[1], value_2[1], value_3[1]);
#   for r in rows
            {
                let found = scores[(team + {{ n }} * TEAMS) * ROWS + {{ r }}];
                let row_max = max(row_max_{{ r }}, highest(found));
                let fade = exp(row_max_{{ r }} - row_max);
                let weights = exp(found - row_max);
                row_max_{{ r }} = row_max;
                row_sum_{{ r }} = row_sum_{{ r }} * fade + sum_of(weights);
                sums_{{ r }}[0] = fma(sums_{{ r }}[0], vec4(fade), add_product(vec4f(), low, weights));
                sums_{{ r }}[1] = fma(sums_{{ r }}[1], vec4(fade), add_product(vec4f(), high, weights));
            }
#   endfor
        }
# endfor
{{ fetch("", "values", "next_key") }}
        first_key = next_key;
    }

    // Join the teams.
    workgroupBarrier();
# for r in rows
    terms[({{ r }} * THREADS + thread) * 2] = sums_{{ r }}[0];
    terms[({{ r }} * THREADS + thread) * 2 + 1] = sums_{{ r }}[1];
# endfor
    if lane == 0 {
# for r in rows
        scores[team * ROWS + {{ r }}] = vec4(row_max_{{ r }}, row_sum_{{ r }}, 0.0, 0.0);
# endfor
    }
    workgroupBarrier();
    for (var at = thread; at < min(ROWS, rows_of_a_seq_head() - first_row) * VECTORS; at += THREADS) {
        let r = at / VECTORS;
        let vector = at % VECTORS;
        var whole = no_keys();
# set teams = range(config.threads // config.lanes(layouts))
# for other in teams
        let statistics_{{ other }} = scores[{{ other }} * ROWS + r].xy;
        whole.row_max = max(whole.row_max, statistics_{{ other }}.x);
# endfor
# for other in teams
        whole = add(whole, Part(terms[(r * THREADS + {{ other }} * LANES) * 2 + vector], statistics_{{ other }}.x, statistics_{{ other }}.y));
# endfor
        deliver(row_index(seq_head, first_row + r), part, vector, whole);
    }
}
