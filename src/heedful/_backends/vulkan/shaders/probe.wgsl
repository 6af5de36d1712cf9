// Try what the other shaders assume and WGSL does not promise. The numbers come in as minus
// infinity, NaN, 0 and a word of two float16: NaN and the smallest subnormal.

@group(0) @binding(0) var<storage, read_write> numbers: array<vec4f, 3>;

var<workgroup> strays: atomic<u32>;

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) invocation: u32) {
    atomicStore(&strays, 0u);  // lavapipe does not clear workgroup memory, as WGSL says it must
    workgroupBarrier();
# if subgroups
    // Do four neighbours in a workgroup lie side by side in a subgroup?
    let neighbours = vec2(subgroupShuffleXor(invocation, 1u), subgroupShuffleXor(invocation, 2u));
    if any(neighbours != (vec2(invocation) ^ vec2(1u, 2u))) {
        atomicAdd(&strays, 1u);
    }
# endif
    workgroupBarrier();
    if invocation == 0u {
        let given = numbers[0];
        let halves = unpack2x16float(bitcast<u32>(given.w));
        numbers[1] = vec4(exp(given.x), exp(given.z), halves.y, f32(atomicLoad(&strays)));
        numbers[2] = vec4(exp(given.y), fma(given.y, given.z, given.z), given.z / given.y, halves.x);
    }
}
