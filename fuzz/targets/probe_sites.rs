//! A function's code, searched for the places where it can be probed.
#![no_main]

use pmuscope::model::Arch;
use pmuscope::symbols::find_sites;

libfuzzer_sys::fuzz_target!(|code: &[u8]| {
    for (arch, is_go) in [
        (Arch::X86_64, false),
        (Arch::X86_64, true),
        (Arch::Arm64, false),
        (Arch::Arm64, true),
    ] {
        if let Ok(sites) = find_sites(arch, code, is_go) {
            let jumps = sites.jumps_out.iter().map(|jump| jump.offset);
            let mut exits = jumps.chain(sites.returns);
            assert!(exits.all(|site| site < code.len() as u64));
        }
    }
});
