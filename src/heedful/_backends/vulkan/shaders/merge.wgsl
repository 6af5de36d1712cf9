// Join each row's parts. A workgroup takes a few vectors of a row, and its teams share the parts.
// The order is fixed, and an empty part changes no bit.
# include "softmax.wgsl"

const LANES = {{ lanes }};
const TEAMS = {{ teams }};

var<workgroup> maxima: array<f32, LANES * TEAMS>;
var<workgroup> by_team: array<Part, LANES * TEAMS>;

@compute @workgroup_size(LANES * TEAMS)
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) invocation: u32,
) {
    let id = i32(workgroup.y * grid.x + workgroup.x);
    let strips = (params.vectors + LANES - 1) / LANES;
    let row = id / strips;
    if row >= params.seq_heads * params.group * params.tokens {
        return;
    }
    let thread = i32(invocation);
    let team = thread / LANES;
    let vector = id % strips * LANES + thread % LANES;

    var whole = no_keys();
    for (var number = team; number < params.parts; number += TEAMS) {
        let at = part_at(row, number);
        let statistics = parts[at + params.vectors];
        whole = join(whole, Part(parts[at + min(vector, params.vectors - 1)], statistics.x, statistics.y));
    }
    maxima[thread] = whole.row_max;
    workgroupBarrier();
    var row_max = LOWEST;
# for other in range(teams)
    row_max = max(row_max, maxima[thread % LANES + {{ other }} * LANES]);
# endfor
    by_team[thread] = add(Part(vec4f(), row_max, 0.0), whole);
    workgroupBarrier();
    if team == 0 && vector < params.vectors {
        whole = by_team[thread];
# for other in range(1, teams)
        whole.sums += by_team[thread + {{ other }} * LANES].sums;
        whole.row_sum += by_team[thread + {{ other }} * LANES].row_sum;
# endfor
        finish(row, vector, whole);
    }
}
