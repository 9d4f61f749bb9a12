//! ELF files: symbol tables, Go tables, PLTs, MiniDebugInfo, DWARF, unwind tables and code.
#![no_main]

use pmuscope::config::SymbolDepth;
use pmuscope::host::Host;
use pmuscope::symbols::{Settings, Symbolizer};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::Builder::new()
        .prefix("libc.so")
        .tempfile()
        .unwrap();
    std::fs::write(&file, bytes).unwrap();
    let settings = Settings {
        memory: 24 << 20,
        debug_dirs: Vec::new(),
        symfs: None,
    };
    let mut symbolizer = Symbolizer::new(Host::under(file.path()).into(), settings);
    let Ok(module) = symbolizer.open_file(file.path()) else {
        return;
    };
    let offsets: Vec<_> = (0..0x1400).step_by(0x50).collect();
    module.c_library_returns(&offsets);
    for symbol in symbolizer.lookup(&module, &offsets, SymbolDepth::Dwarf) {
        assert!(
            symbol
                .range
                .is_none_or(|(start, end)| (start..end).contains(&symbol.file_address))
        );
        symbol
            .range
            .map(|range| symbolizer.disassemble(&module, range, 4));
    }
});
