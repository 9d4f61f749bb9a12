//! The code of a few functions, searched for the places where the first can be probed.
#![no_main]

use pmuscope::model::Arch;
use pmuscope::symbols::{Role, find_sites, plan_probes};

/// A function's own returns and jumps lie within it.
fn check_sites(arch: Arch, code: &[u8], is_go: bool) {
    if let Ok(sites) = find_sites(arch, code, is_go) {
        let jumps = sites.jumps_out.iter().map(|jump| jump.offset);
        let mut exits = jumps.chain(sites.returns);
        assert!(exits.all(|site| site < code.len() as u64));
    }
}

/// The code is cut into functions that are short enough for a random jump to reach the start of another.
fn check_plan(arch: Arch, code: &[u8], is_go: bool) {
    const FUNCTION_BYTES: usize = 16;
    let sites_at = |address: u64| {
        let address = address as usize;
        let function = code.chunks(FUNCTION_BYTES).nth(address / FUNCTION_BYTES)?;
        let is_start = address.is_multiple_of(FUNCTION_BYTES);
        is_start.then(|| find_sites(arch, function, is_go))
    };
    let Some(Ok(sites)) = sites_at(0) else {
        return;
    };
    let Ok(probes) = plan_probes(0, &sites, &sites_at) else {
        return;
    };
    assert!(probes.iter().all(|probe| probe.address < code.len() as u64));
    let entry = &probes[probes.len() - 1].roles;
    assert!(entry.contains(&Role::Entry) && !entry.contains(&Role::Return));
}

libfuzzer_sys::fuzz_target!(|code: &[u8]| {
    for (arch, is_go) in [
        (Arch::X86_64, false),
        (Arch::X86_64, true),
        (Arch::Arm64, false),
        (Arch::Arm64, true),
    ] {
        check_sites(arch, code, is_go);
        check_plan(arch, code, is_go);
    }
});
