//! What can be told of files whose symbols or DWARF are gone, or lie elsewhere.

use serde_json::Value;

use crate::support::*;

fn symbolize(program: &str, addresses: &[u64]) -> Vec<Value> {
    let addresses = addresses.iter().map(|address| format!("{address:x} "));
    let addresses: String = addresses.collect();
    let command = format!("{} symbolize --json --elf {program} {addresses}", binary());
    serde_json::from_str(&shell(&command)).unwrap()
}

/// Every address of a function.
fn all_of(program: &str, function: &str) -> Vec<u64> {
    let (start, size) = symbol(program, function);
    (start..start + size).collect()
}

#[test]
fn stripped_functions_are_told_apart_by_their_bounds_and_never_take_a_neighbours_name() {
    need!("strip");
    let folder = folder();
    let place = folder.path().display();
    let source = repository("tests/fixtures/work.c").display().to_string();
    shell(&format!(
        "cd {place}; cc -O1 -pthread -Wl,--export-dynamic-symbol=alpha -o whole {source}
         strip -o bare whole; strip -x -o globals whole; cp bare headless
         printf '\\0\\0' | dd of=headless bs=1 seek=60 conv=notrunc"
    ));
    let whole = format!("{place}/whole");
    for (file, function, keeps_its_symbol) in [
        ("bare", "alpha", true),
        ("bare", "beta", false),
        ("globals", "beta", true),
        ("globals", "faults", false),
        ("headless", "beta", false),
    ] {
        let addresses = all_of(&whole, function);
        let by_start = format!("{file}+{:#x}", addresses[0]);
        let expected = if keeps_its_symbol {
            function
        } else {
            &by_start
        };
        for answer in symbolize(&format!("{place}/{file}"), &addresses) {
            assert_eq!(answer["function"], expected, "{answer}");
        }
    }
}

#[test]
fn split_dwarf_gives_the_lines_and_inlined_frames_of_a_whole_build() {
    need!("dwp");
    for version in [4, 5] {
        let folder = folder();
        let place = folder.path().display();
        let source = repository("tests/fixtures/work.c").display().to_string();
        let compile = format!("cc -O1 -gdwarf-{version} -pthread {source}");
        shell(&format!(
            "cd {place}; {compile} -o whole; {compile} -gsplit-dwarf -c -o work.o; cc -o split work.o"
        ));
        let frames = |file: &str| {
            let program = format!("{place}/{file}");
            let addresses = ["alpha", "beta", "main"].map(|name| all_of(&program, name));
            let answers = symbolize(&program, &addresses.concat());
            Vec::from_iter(answers.iter().map(|answer| answer["frames"].clone()))
        };
        let expected = frames("whole");
        let has_inlined = |all: &[Value]| all.iter().any(|frames| frames[0]["function"] == "churn");
        assert!(has_inlined(&expected));
        assert_eq!(frames("split"), expected, "DWARF {version} in a .dwo");

        // Debian 12 has no tool that packs gcc's DWARF 5.
        if version == 4 {
            shell(&format!("cd {place}; dwp -e split; rm work.dwo"));
            assert_eq!(frames("split"), expected, "in a .dwp");
        }

        // The half of another build is not taken, and the lines stay.
        shell(&format!(
            "cd {place}; rm -f split.dwp; {compile} -O2 -gsplit-dwarf -c -o work.o"
        ));
        let alone = frames("split");
        assert!(!has_inlined(&alone) && alone[0][0]["line"] == expected[0][0]["line"]);
    }
}

#[test]
fn a_package_of_dwarf_5_gives_inlined_frames() {
    need!("rustc");
    let folder = folder();
    let program = folder.path().join("packed").display().to_string();
    let source = "#[inline(always)] fn inner(n: u64) -> u64 { std::hint::black_box(n) * 3 }
        #[unsafe(no_mangle)] #[inline(never)] pub fn outer(n: u64) -> u64 { inner(n) + 1 }
        fn main() { outer(1); }";
    std::fs::write(format!("{program}.rs"), source).unwrap();
    shell(&format!(
        "rustc -g -O -C split-debuginfo=packed -C dwarf-version=5 -o {program} {program}.rs"
    ));
    let has_inner = || {
        let answers = symbolize(&program, &all_of(&program, "outer"));
        let mut frames = answers.iter().map(|answer| answer["frames"].to_string());
        frames.any(|frames| frames.contains("inner"))
    };
    assert!(has_inner());
    std::fs::remove_file(format!("{program}.dwp")).unwrap();
    assert!(!has_inner());
}

#[test]
fn stripped_go_has_the_lines_that_its_dwarf_gives() {
    need!("go", "strip");
    let command = r#"CGO_ENABLED=0 GOCACHE="${out%/*/*}/go-cache" go build -o "$out" "$in"; strip -o "$out.bare" "$out""#;
    let program = build("lines", "spin.go", command);
    let addresses =
        ["main.grind", "main.main", "runtime.mallocgc"].map(|name| all_of(&program, name));
    let places = |file: &str| {
        let answers = symbolize(file, &addresses.concat());
        Vec::from_iter(
            answers
                .iter()
                .map(|answer| (answer["file"].clone(), answer["line"].clone())),
        )
    };
    let stripped = places(&format!("{program}.bare"));
    assert!(stripped[0].0.as_str().unwrap().ends_with("spin.go"));
    assert_eq!(stripped, places(&program));
}
