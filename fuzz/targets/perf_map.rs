//! A JIT's perf map.
#![no_main]

use pmuscope::config::SymbolDepth::Elf;
use pmuscope::host::Host;
use pmuscope::symbols::{Place, Settings, Symbolizer};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("tmp")).unwrap();
    std::fs::write(root.path().join("tmp/perf-1.map"), bytes).unwrap();
    let settings = Settings {
        memory: 1 << 20,
        debug_dirs: Vec::new(),
        symfs: Some(root.path().into()),
    };
    let mut symbolizer = Symbolizer::new(Host::under(root.path()).into(), settings);
    let module = symbolizer.open(&Place::Jit(1), Elf);
    for symbol in symbolizer.lookup(&module, &[0, 0x1008, 0x2000, u64::MAX], Elf) {
        assert!(
            symbol
                .range
                .is_none_or(|(start, end)| (start..end).contains(&symbol.file_address))
        );
    }
});
