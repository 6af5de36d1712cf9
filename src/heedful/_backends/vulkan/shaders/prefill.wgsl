// A tile of rows against one part of its keys, a block at a time.
//
// Invocations form a grid. In the first product each holds a few rows by four keys, and in the
// second the same rows by a few vectors of values. Between the two, each weighs a share of one row.
# include "softmax.wgsl"
# include "stored.wgsl"
# include "scores.wgsl"

# set own_rows = range(config.thread_rows)
# set own_vectors = range(config.thread_vectors(layouts))
# set exact = layouts.queries.dtype == "float32"

const ROWS = {{ config.rows }};
const KEYS = {{ config.keys }};
const COLUMNS = KEYS / 4;
const THREADS = {{ config.threads }};
const LINES = THREADS / COLUMNS;
const SHARES = THREADS / ROWS;
const STAGED_OCTETS = {{ config.staged_octets }};
const STAGED_VALUES = {{ config.staged_values(layouts) }};
// Odd pitches keep neighbouring rows in different banks.
const PITCH = 2 * STAGED_OCTETS + 1;
const SCORE_PITCH = COLUMNS + 1;
const VALUE_PITCH = {{ own_vectors | length }} * COLUMNS;

// Some dims of the tile's queries and of the block's keys; later, some of the block's values.
var<workgroup> staged: array<vec4f, {{ config.staged_vectors(layouts) }}>;
var<workgroup> scores: array<vec4f, ROWS * SCORE_PITCH>;
var<workgroup> by_share: array<f32, THREADS>;
var<workgroup> by_row: array<f32, ROWS>;

fn stage(at: i32, octet: Octet) {
    staged[at] = octet[0];
    staged[at + 1] = octet[1];
}

{# Invocations share some lines of octets, taking turns. A whole turn leaves none idle. #}
# macro turns(lines, width)
#   for turn in range(-(-lines * width // config.threads))
#     set number = "(thread + %d * THREADS)" % turn
{{ caller(turn, "(%s / %d)" % (number, width), "(%s %% %d)" % (number, width), (turn + 1) * config.threads <= lines * width) }}
#   endfor
# endmacro

# macro stage_fetched(name, lines, width, first_line, pitch)
#   call(turn, line, octet, is_whole) turns(lines, width)
            if {{ "true" if is_whole else "%s < %d" % (line, lines) }} {
                stage(({{ first_line }} + {{ line }}) * {{ pitch }} + 2 * {{ octet }}, expand_{{ name }}({{ name }}_{{ turn }}));
            }
#   endcall
# endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) invocation: u32) {
    let thread = i32(invocation % THREADS);  // the remainder tells a compiler its range
    let column = thread % COLUMNS;
    let own_line = thread / COLUMNS;
    let share = thread / ROWS;
    let weighed = thread % ROWS;

    // Late tiles see the most keys under a causal rule, so they start first.
    let id = params.first_workgroup + i32(workgroup.x);
    let part = id % params.parts;
    let seq_head = id / params.parts % params.seq_heads;
    let first_row = (params.tiles - 1 - id / params.parts / params.seq_heads) * ROWS;
    let stored_seq_head = params.first_seq_head + seq_head;
    let seq = seqlens_of(seq_head);
    let walk = walk_of(seq, seq_head, first_row, ROWS, part, KEYS);
    let row = row_of(seq, seq_head, first_row + weighed);
# call(turn, line, octet, is_whole) turns(config.rows, config.staged_octets)
    let query_{{ turn }} = row_index(seq_head, first_row + {{ line }});
# endcall

    var row_max = LOWEST;
    var row_sum = 0.0;
# for r in own_rows
#   for v in own_vectors
    var sums_{{ r }}_{{ v }} = vec4f();
#   endfor
# endfor

    for (var step = walk.first; step < walk.stop; step++) {
        let first_key = block_at(walk, step) * KEYS;

        // Queries times keys. In float32 each stage is summed on its own, or rounding would build up.
# set running = "stage" if exact else "products"
# for r in own_rows
        var products_{{ r }} = vec4f();
# endfor
        for (var first = 0; first < KEY_OCTETS; first += STAGED_OCTETS) {
            // Every load starts before any is stored. A column's four keys lie COLUMNS lines apart.
# call(turn, line, octet, is_whole) turns(config.rows, config.staged_octets)
            let queries_{{ turn }} = fetch_queries(0, query_{{ turn }}, min(first + {{ octet }}, KEY_OCTETS - 1));
# endcall
# call(turn, line, octet, is_whole) turns(config.keys, config.staged_octets)
            let slot_{{ turn }} = slot_of(seq, first_key + {{ line }} % COLUMNS * 4 + {{ line }} / COLUMNS);
            let keys_{{ turn }} = fetch_keys(stored_seq_head, slot_{{ turn }}, min(first + {{ octet }}, KEY_OCTETS - 1));
# endcall
{{ stage_fetched("queries", config.rows, config.staged_octets, 0, "PITCH") }}
{{ stage_fetched("keys", config.keys, config.staged_octets, "ROWS", "PITCH") }}
            workgroupBarrier();
# for r in own_rows if exact
            var stage_{{ r }} = vec4f();
# endfor
            for (var turn = 0; turn < 2 * min(STAGED_OCTETS, KEY_OCTETS - first); turn += {{ config.unrolled }}) {
# for u in range(config.unrolled)
                {
                    let vector = (turn & (2 * STAGED_OCTETS - {{ config.unrolled }})) + {{ u }};
                    let by_dim = transpose(mat4x4f(
#   for key in range(4)
                        staged[(ROWS + {{ key }} * COLUMNS + column) * PITCH + vector],
#   endfor
                    ));
#   for r in own_rows
                    {{ running }}_{{ r }} = add_product({{ running }}_{{ r }}, by_dim, staged[(own_line + {{ r }} * LINES) * PITCH + vector]);
#   endfor
                }
# endfor
            }
# for r in own_rows if exact
            products_{{ r }} += stage_{{ r }};
# endfor
            workgroupBarrier();
        }
# for r in own_rows
        scores[(own_line + {{ r }} * LINES) * SCORE_PITCH + column] = products_{{ r }};
# endfor
        workgroupBarrier();

        // The options, and each row's maximum.
        var own_max = row_max;
        for (var quad = share; quad < COLUMNS; quad += SHARES) {
            let found = scores_of(row, first_key + 4 * quad, scores[weighed * SCORE_PITCH + quad]);
            scores[weighed * SCORE_PITCH + quad] = found;
            own_max = max(own_max, highest(found));
        }
        by_share[thread] = own_max;
        workgroupBarrier();

        // The weights.
        let old_max = row_max;
# for other in range(config.threads // config.rows)
        row_max = max(row_max, by_share[weighed + {{ other }} * ROWS]);
# endfor
        var added = vec4f();
        for (var quad = share; quad < COLUMNS; quad += SHARES) {
            let weights = exp(scores[weighed * SCORE_PITCH + quad] - row_max);
            scores[weighed * SCORE_PITCH + quad] = weights;
            added += weights;
        }
        let fade = exp(old_max - row_max);
        row_sum = row_sum * fade + sum_of(added);
        if share == 0 {
            by_row[weighed] = fade;
        }
        workgroupBarrier();

        // Weights times values. In float32 each block is summed on its own too.
# set running = "block" if exact else "sums"
# for r in own_rows
#   for v in own_vectors
        sums_{{ r }}_{{ v }} *= by_row[own_line + {{ r }} * LINES];
#     if exact
        var block_{{ r }}_{{ v }} = vec4f();
#     endif
#   endfor
# endfor
        for (var first = 0; first < KEYS; first += STAGED_VALUES) {
# call(turn, line, octet, is_whole) turns(config.staged_values(layouts), layouts.values.octets)
            let values_{{ turn }} = fetch_values(stored_seq_head, slot_of(seq, first_key + first + {{ line }}), {{ octet }});
# endcall
{{ stage_fetched("values", config.staged_values(layouts), layouts.values.octets, 0, "VALUE_PITCH") }}
            workgroupBarrier();
            for (var turn = 0; turn < STAGED_VALUES / 4; turn++) {
                let quad = turn & (STAGED_VALUES / 4 - 1);
# for r in own_rows
                let weights_{{ r }} = scores[(own_line + {{ r }} * LINES) * SCORE_PITCH + ((first / 4 + quad) & (COLUMNS - 1))];
# endfor
# for v in own_vectors
                let by_key_{{ v }} = mat4x4f(
#   for key in range(4)
                    staged[(4 * quad + {{ key }}) * VALUE_PITCH + {{ v }} * COLUMNS + column],
#   endfor
                );
#   for r in own_rows
                {{ running }}_{{ r }}_{{ v }} = add_product({{ running }}_{{ r }}_{{ v }}, by_key_{{ v }}, weights_{{ r }});
#   endfor
# endfor
            }
            workgroupBarrier();
        }
# for r in own_rows if exact
#   for v in own_vectors
        sums_{{ r }}_{{ v }} += block_{{ r }}_{{ v }};
#   endfor
# endfor
    }

    by_share[thread] = row_sum;
    if share == 0 {
        by_row[weighed] = row_max;
    }
    workgroupBarrier();
    // One copy of this code serves all of an invocation's sums, which keeps the shader small.
    var sums = array({% for r in own_rows %}{% for v in own_vectors %}sums_{{ r }}_{{ v }}, {% endfor %}{% endfor %});
    for (var r = 0; r < {{ config.thread_rows }}; r++) {
        let line = own_line + r * LINES;
        var whole = 0.0;
# for other in range(config.threads // config.rows)
        whole += by_share[line + {{ other }} * ROWS];
# endfor
        let index = row_index(seq_head, first_row + line);
        for (var v = 0; v < {{ own_vectors | length }}; v++) {
            let vector = v * COLUMNS + column;
            if first_row + line < rows_of_a_seq_head() && vector < VECTORS {
                deliver(index, part, vector, Part(sums[r * {{ own_vectors | length }} + v], by_row[line], whole));
            }
        }
    }
}
