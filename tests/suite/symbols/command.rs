//! `pmuscope symbolize`.

use serde_json::Value;

use super::cpp;
use crate::support::*;

fn symbolize(arguments: &[&str]) -> Vec<Value> {
    serde_json::from_str(&run(
        &[&[&*binary(), "symbolize", "--json"], arguments].concat()
    ))
    .unwrap()
}

/// Some processors never take an interrupt in a stub, so this asks by address.
#[test]
fn a_plt_stub_is_named() {
    let stub = shell(&format!(
        "objdump -d {} | awk '/<clock_gettime@plt>:/ {{ print $1 }}'",
        work()
    ));
    assert_eq!(
        symbolize(&["--elf", &work(), &format!("0x{}", stub.trim())])[0]["function"],
        "clock_gettime@plt"
    );
}

#[test]
fn the_last_address_of_all_has_no_name_and_no_lines() {
    let symbol = &symbolize(&["--elf", &work(), "0xffffffffffffffff"])[0];
    assert_eq!(
        (&symbol["function"], &symbol["frames"]),
        (&Value::Null, &serde_json::json!([]))
    );
}

#[test]
fn symbolize_gives_the_whole_symbol_of_a_process() {
    let (program, process) = (work(), Process::start(&[&work(), "naps", "100000"]));
    until("its start", || process.proc("maps").contains("libc"));
    let (base, (start, size)) = (
        u64::from_str_radix(process.proc("maps").split('-').next().unwrap(), 16).unwrap(),
        symbol(&program, "alpha"),
    );
    let found = symbolize(&[
        "--asm",
        "--pid",
        &process.pid().to_string(),
        &format!("{:#x}", base + start + size / 2),
        "1",
    ]);
    let (one, source) = (
        &found[0],
        std::fs::read_to_string(repository("tests/fixtures/work.c")).unwrap(),
    );
    let line_of = |text| source.lines().position(|line| line.contains(text)).unwrap() + 1;
    let expected = serde_json::json!({
        "function": "alpha", "mangled": "alpha", "module": program, "offset": size / 2, "end": format!("{:#x}", start + size),
        "file_address": format!("{:#x}", start + size / 2), "first_line": line_of("void alpha"), "line": line_of("sink += round"),
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&one[key], value, "{key}"));
    assert!(
        one["frames"][0]["function"] == "churn"
            && one["frames"][1]["line"] == line_of("void alpha")
            && one["root"].is_string(),
        "{one}"
    );
    let code = one["instructions"].as_array().unwrap();
    assert_eq!(
        code.iter()
            .map(|one| one["bytes"].as_str().unwrap().len() as u64 / 2)
            .sum::<u64>(),
        size
    );
    assert!(
        code.iter()
            .any(|one| one["text"] == "ret" && one["line"].is_u64())
            && found[1]["function"].is_null()
    );
    assert!(
        pmuscope(&["symbolize", "--elf", &program, &format!("{start:x}")])
            .1
            .contains("alpha+0x0")
    );
    assert_eq!(
        [
            pmuscope(&["symbolize", "--elf", "/dev/null", "1"]).0,
            pmuscope(&["symbolize", "--kernel", "xyz"]).0
        ],
        [2, 2]
    );
}

#[test]
fn arm64_code_is_named_and_disassembled_on_any_machine() {
    need!("aarch64-linux-gnu-gcc");
    let program = build(
        "work-arm64",
        "work.c",
        r#"aarch64-linux-gnu-gcc -O1 -g -o "$out" "$in""#,
    );
    let listing = pmuscope(&[
        "symbolize",
        "--asm",
        "--elf",
        &program,
        &format!("{:x}", symbol(&program, "instructions").0),
    ])
    .1;
    assert!(
        ["instructions+0x0", "subs x", "b.ne", "work.c:"]
            .iter()
            .all(|part| listing.contains(part)),
        "{listing}"
    );
}

#[test]
fn the_running_kernel_is_named_as_kallsyms_has_it() {
    need!("root");
    let address = u64::from_str_radix(
        shell("awk '$3 == \"schedule_timeout\" {print $1}' /proc/kallsyms").trim(),
        16,
    )
    .unwrap();
    let found = &symbolize(&["--kernel", &format!("{:x}", address + 4)])[0];
    assert!(
        found["function"] == "schedule_timeout" && found["offset"] == 4,
        "{found}"
    );
}

#[test]
fn names_files_and_lines_agree_with_llvm_on_ten_thousand_addresses() {
    need!("llvm-symbolizer", "c++");
    let compressed = build(
        "words-dwarf4",
        "words.cpp",
        r#"c++ -O2 -gdwarf-4 -gz -flto -o "$out" "$in""#,
    );
    for program in [binary(), cpp(), compressed] {
        let table = shell(&format!(
            "nm -S --defined-only {program} | awk 'NF == 4 && $3 ~ /[tTwW]/'"
        ));
        let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
        let functions: Vec<_> = table
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>())
            .map(|row| (hex(row[0]), hex(row[1]), row[3]))
            .collect();
        let mut rng = fastrand::Rng::with_seed(3);
        let addresses: Vec<_> = (0..10_000)
            .map(|_| {
                let (start, size, _) = functions[rng.usize(..functions.len())];
                format!("{:#x}", start + rng.u64(..size))
            })
            .collect();
        let addresses: Vec<_> = addresses.iter().map(String::as_str).collect();
        let theirs: Vec<Value> = serde_json::from_str(&run(&[
            &[
                "llvm-symbolizer",
                "--output-style=JSON",
                "--no-demangle",
                "--obj",
                &program,
            ],
            &addresses[..],
        ]
        .concat()))
        .unwrap();
        let starts: std::collections::BTreeSet<_> = functions
            .iter()
            .map(|(start, _, name)| (format!("{start:#x}"), *name))
            .collect();
        let agrees = |(ours, theirs): &(&Value, &Value)| {
            let frames = theirs["Symbol"].as_array().unwrap();
            // One function can have several names.
            let named = [&ours["mangled"], &frames[frames.len() - 1]["FunctionName"]]
                .iter()
                .all(|name| {
                    starts.contains(&(
                        ours["start"].as_str().unwrap_or_default().into(),
                        name.as_str().unwrap_or_default(),
                    ))
                });
            let place = |file: &Value, line: &Value| {
                line.as_u64().filter(|line| *line > 0).map(|line| {
                    (
                        file.as_str()
                            .unwrap()
                            .rsplit('/')
                            .next()
                            .unwrap()
                            .to_owned(),
                        line,
                    )
                })
            };
            let own = ours["frames"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|frame| place(&frame["file"], &frame["line"]));
            named
                && own.eq(frames
                    .iter()
                    .filter_map(|frame| place(&frame["FileName"], &frame["Line"])))
        };
        let ours = symbolize(&[&["--elf", &program], &addresses[..]].concat());
        let differing: Vec<_> = ours
            .iter()
            .zip(&theirs)
            .filter(|pair| !agrees(pair))
            .collect();
        println!("{program}: {} of 10000 differ", differing.len());
        assert!(
            ours.len() == 10_000 && differing.len() <= 10,
            "{} differ in {program}, such as {:#?}",
            differing.len(),
            &differing[..3]
        );
        assert!(ours.iter().filter(|one| one["line"].is_u64()).count() > 3000);
    }
}

#[test]
fn dwarf_that_zstd_compressed_gives_the_same_lines() {
    need!("objcopy");
    let folder = folder();
    let compressed = format!("{}/work", folder.path().display());
    run(&[
        "objcopy",
        "--compress-debug-sections=zstd",
        &work(),
        &compressed,
    ]);
    let address = format!("{:x}", symbol(&work(), "alpha").0);
    let frames = |program: &str| symbolize(&["--elf", program, &address])[0]["frames"].clone();
    assert!(frames(&work())[0]["line"].is_u64());
    assert_eq!(frames(&compressed), frames(&work()));
}
