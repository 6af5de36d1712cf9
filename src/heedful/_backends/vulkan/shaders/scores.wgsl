// Which keys a row sees, the blocks that a tile therefore visits, and what the options do to a score.

fn seqlens_of(seq_head: i32) -> Seqlens {
    let at = params.sequences_at + seq_head / params.kv_heads * {{ Seqlens._fields | length }};
    return Seqlens({% for _ in Seqlens._fields %}integer_at(at + {{ loop.index0 }}), {% endfor %});
}

fn rows_of_a_seq_head() -> i32 {
    return params.tokens * params.group;
}

// Where a seq_head's row lies among the queries and the results. Numbers past the last repeat it.
fn row_index(seq_head: i32, number: i32) -> i32 {
    let own = min(number, rows_of_a_seq_head() - 1);
    return (seq_head * params.group + own % params.group) * params.tokens + own / params.group;
}

// Each interval is a first key and a stop. Both ends rise with the token.
struct Reach { window: vec2i, prefix: vec2i }

fn reach_of(seq: Seqlens, seq_head: i32, token: i32) -> Reach {
    let position = seq.position + token;
    var bounds = vec2(0, seq.length);
    if HAS_EXTRAS && params.documents_at != 0 {
        let at = params.documents_at + 2 * (seq_head / params.kv_heads * params.longest + max(position, 0));
        bounds = select(vec2(integer_at(at), min(integer_at(at + 1), seq.length)), vec2i(), position < 0);
    }
    return Reach(
        vec2(max(bounds.x, position - params.left), min(bounds.y, position + params.right + 1)),
        vec2(bounds.x, min(bounds.y, seq.prefix)),
    );
}

struct Row { reach: Reach, position: i32, last_key: i32, slope: f32, mask: i32 }

fn row_of(seq: Seqlens, seq_head: i32, number: i32) -> Row {
    let token = number / params.group;
    var row = Row();
    if token >= seq.queries {
        return row;
    }
    row.reach = reach_of(seq, seq_head, token);
    row.position = seq.position + token;
    row.last_key = seq.length - 1;
    if HAS_EXTRAS && params.alibi_at != 0 {
        row.slope = float_at(params.alibi_at + seq_head * params.group + number % params.group);
    }
    row.mask = seq_head / params.kv_heads * params.mask_item_stride + token * params.mask_token_stride
        + (seq_head % params.kv_heads * params.group + number % params.group) * params.mask_head_stride;
    return row;
}

// The prefix's blocks and then the window's, as steps from 0. A part takes those from `first` to `stop`.
struct Walk { first: i32, stop: i32, prefix_steps: i32, prefix_block: i32, window_block: i32 }

fn walk_of(seq: Seqlens, seq_head: i32, first_row: i32, rows: i32, part: i32, block: i32) -> Walk {
    let first_token = first_row / params.group;
    let last_token = min((first_row + rows - 1) / params.group, seq.queries - 1);
    if last_token < first_token {
        return Walk();
    }
    let low = reach_of(seq, seq_head, first_token);
    let high = reach_of(seq, seq_head, last_token);
    let prefix_block = low.prefix.x / block;
    let prefix_steps = select(0, (high.prefix.y + block - 1) / block - prefix_block, high.prefix.y > low.prefix.x);
    let window_block = max(low.window.x / block, prefix_block + prefix_steps);
    let steps = prefix_steps + max((max(high.window.y, 0) + block - 1) / block - window_block, 0);
    return Walk(part * params.part_blocks, min((part + 1) * params.part_blocks, steps), prefix_steps, prefix_block, window_block);
}

fn block_at(walk: Walk, step: i32) -> i32 {
    return select(walk.window_block + step - walk.prefix_steps, walk.prefix_block + step, step < walk.prefix_steps);
}

// The built-in one may overflow, and is inexact near 0, which a large cap magnifies.
fn exact_tanh(x: vec4f) -> vec4f {
    let square = x * x;
    let near = x - x * square * (45045.0 + square * (2772.0 + square * 27.0))
        / (135135.0 + square * (62370.0 + square * (3150.0 + square * 28.0)));
    let decay = exp(-2.0 * abs(x));
    let far = (1.0 - decay) / (1.0 + decay);
    return select(select(far, -far, x < vec4f()), near, abs(x) < vec4(1.0));
}

fn within(keys: vec4i, interval: vec2i) -> vec4<bool> {
    return (keys >= interval.xxxx) & (keys < interval.yyyy);
}

fn mask_words(at: vec4i) -> vec4u {
    let words = params.mask_at + at;
    return vec4(inputs[words.x], inputs[words.y], inputs[words.z], inputs[words.w]);
}

// From a row's products with four keys to its scores. Hidden ones are minus infinity.
fn scores_of(row: Row, first_key: i32, products: vec4f) -> vec4f {
    let keys = first_key + vec4(0, 1, 2, 3);
    var visible = within(keys, row.reach.window) | within(keys, row.reach.prefix);
    var scores = products * params.scale;
    if HAS_EXTRAS && params.softcap != 0.0 {
        scores = params.softcap * exact_tanh(scores / params.softcap);
    }
    if HAS_EXTRAS && params.alibi_at != 0 {
        scores -= row.slope * vec4f(abs(row.position - keys));
    }
    if HAS_EXTRAS && params.mask_at != 0 {
        let at = row.mask + min(keys, vec4(max(row.last_key, 0))) * params.mask_key_stride;
        if params.mask_is_boolean != 0 {
            visible &= ((mask_words(at >> vec4(2u)) >> (vec4u(at & vec4(3)) * 8u)) & vec4(0xffu)) != vec4u();
        } else {
            let bias = mask_words(at);
            visible &= bias != vec4(0xff800000u);
            scores += bitcast<vec4f>(bias);
        }
    }
    return select(vec4(params.minus_infinity), scores, visible);
}
