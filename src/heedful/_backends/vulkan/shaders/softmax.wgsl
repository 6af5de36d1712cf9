// The call's inputs and results, and softmax in parts.
//
// A compiler may assume that no number is NaN or infinite, so only bits are tested for them, and
// nothing depends on what `max` or a comparison makes of NaN.

{{ declare(Params) }}
{{ declare(Seqlens) }}

@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage> inputs: array<u32>;
// A row of either is its vectors, then one of statistics.
@group(0) @binding(5) var<storage, read_write> results: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> parts: array<vec4f>;

// Whether a call has a mask, documents, slopes, a cap or sinks. A short dispatch fetches its code
// from memory, so even the branches that it skips take time.
const HAS_EXTRAS = {{ has_extras | lower }};

// Where a running maximum starts. No visible score is lower, and a hidden one still weighs 0.
const LOWEST = -0x1.fffffep127f;

fn integer_at(word: i32) -> i32 {
    return bitcast<i32>(inputs[word]);
}

fn float_at(word: i32) -> f32 {
    return bitcast<f32>(inputs[word]);
}

fn highest(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

fn sum_of(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

// Four dims of a row over some of its keys. All sums are relative to the maximum.
struct Part { sums: vec4f, row_max: f32, row_sum: f32 }

fn no_keys() -> Part {
    return Part(vec4f(), LOWEST, 0.0);
}

fn is_empty(part: Part) -> bool {
    return bitcast<u32>(part.row_sum) == 0u;
}

fn join(a: Part, b: Part) -> Part {
    let row_max = max(a.row_max, b.row_max);
    let shares = exp(vec2(a.row_max, b.row_max) - row_max);
    return Part(a.sums * shares.x + b.sums * shares.y, row_max, a.row_sum * shares.x + b.row_sum * shares.y);
}

// The same where `whole` has the higher maximum already, so that no step waits for the last one's.
fn add(whole: Part, part: Part) -> Part {
    let share = exp(part.row_max - whole.row_max);
    return Part(whole.sums + part.sums * share, whole.row_max, whole.row_sum + part.row_sum * share);
}

// A part without keys may have multiplied a hidden NaN by 0.
fn cleaned(part: Part) -> Part {
    return Part(select(part.sums, vec4f(), is_empty(part)), part.row_max, part.row_sum);
}

fn with_sink(row: i32, part: Part) -> Part {
    if !HAS_EXTRAS || params.sinks_at == 0 {
        return part;
    }
    let head = row / params.tokens % (params.kv_heads * params.group);
    return join(part, Part(vec4f(), float_at(params.sinks_at + head), 1.0));
}

fn normalised(sums: vec4f, whole: Part) -> vec4f {
    return select(sums / whole.row_sum, vec4f(), is_empty(whole));
}

fn log_sum_exp(whole: Part) -> f32 {
    let is_nan = (bitcast<u32>(whole.row_sum) & 0x7fffffffu) > 0x7f800000u;
    let found = select(whole.row_max + log(whole.row_sum), whole.row_sum, is_nan);
    return select(found, params.minus_infinity, is_empty(whole));
}

fn finish(row: i32, vector: i32, part: Part) {
    let whole = with_sink(row, part);
    results[row * (params.vectors + 1) + vector] = normalised(whole.sums, whole);
    if vector == 0 {
        results[row * (params.vectors + 1) + params.vectors] = vec4(log_sum_exp(whole));
    }
}

fn part_at(row: i32, number: i32) -> i32 {
    return (row * params.parts + number) * (params.vectors + 1);
}

fn deliver(row: i32, number: i32, vector: i32, found: Part) {
    let part = cleaned(found);
    if params.merges == 0 {
        finish(row, vector, part);
        return;
    }
    parts[part_at(row, number) + vector] = part.sums;
    if vector == 0 {
        parts[part_at(row, number) + params.vectors] = vec4(part.row_max, part.row_sum, 0.0, 0.0);
    }
}
