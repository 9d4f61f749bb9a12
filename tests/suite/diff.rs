//! `pmuscope diff`, on each kind of side.

use serde_json::Value;

use crate::support::*;

#[track_caller]
fn changes(arguments: &[&str]) -> Vec<Value> {
    let json = run(&[&[&*binary(), "diff", "--format", "json"], arguments].concat());
    serde_json::from_str(&json).unwrap()
}

#[track_caller]
fn assert_only_beta_grew(changes: &[Value]) {
    let grown = changes.iter().filter(|change| change["verdict"] == "grew");
    assert_eq!(grown.count(), 1, "{changes:#?}");
    assert_eq!(changes[0]["function"], "beta");
    assert_near(
        "its old share",
        changes[0]["old"].as_f64().unwrap(),
        1.0 / 3.0,
        0.3,
    );
    assert_near(
        "its new share",
        changes[0]["new"].as_f64().unwrap(),
        2.0 / 3.0,
        0.2,
    );
}

#[test]
fn the_one_function_that_was_made_slower_comes_first_whatever_the_format() {
    need!("root", "perf");
    let (_alone, folder) = (alone(), folder());
    let path = |name: &str| folder.path().join(name).display().to_string();
    // Another build, in which every address differs.
    let rebuilt = build(
        "work2",
        "work.c",
        r#"cc -O1 -falign-functions=256 -pthread -o "$out" "$in""#,
    );
    let profile = |format: &str, program: &str, factor: &str| {
        let file = path(&format!("{format}{factor}"));
        run(&[
            &binary(),
            "profile",
            "-F",
            "999",
            "--format",
            format,
            "-o",
            &file,
            "--",
            program,
            "release",
            factor,
        ]);
        file
    };
    let (old, new) = (
        profile("pprof", &work(), "1"),
        profile("pprof", &rebuilt, "4"),
    );
    assert_only_beta_grew(&changes(&[&old, &new]));
    assert_eq!(changes(&[&old, &new])[0]["module"], "work2");
    assert_only_beta_grew(&changes(&[&profile("folded", &work(), "1"), &new]));
    let recording = path("perf.data");
    run(&[
        "perf",
        "record",
        "-q",
        "-e",
        "cpu-clock",
        "-F",
        "999",
        "-o",
        &recording,
        &work(),
        "release",
        "4",
    ]);
    assert_only_beta_grew(&changes(&[&old, &recording]));

    let table = run(&[&binary(), "diff", &old, &new]);
    assert!(
        table.contains("normalised by each profile's total"),
        "{table}"
    );
    assert!(
        table
            .lines()
            .find(|line| line.contains('+'))
            .unwrap()
            .ends_with("beta"),
        "{table}"
    );
    assert!(run(&[&binary(), "diff", &old, &old]).contains("no function grew"));
}

#[test]
fn a_side_that_cannot_be_compared_is_named_with_the_cause() {
    let folder = folder();
    let file = |name: &str, content: &[u8]| write(folder.path().join(name), content);
    let good = file("good", b"main;parse 10\n");
    let closed = format!("http://name:secret@127.0.0.1:{}/profiles/cpu", free_port());
    for (side, cause) in [
        (file("empty", b""), "the new profile has no samples"),
        (
            file("prose", b"not a profile\n"),
            "prose: line 1 is not a folded stack",
        ),
        (
            file("binary", b"\x7fELF\0\xff\xff"),
            "it is not pprof, folded stacks or perf.data",
        ),
        (file("wide", b"\xff\xfem\0"), "UTF-16"),
        ("/no/such/file".into(), "/no/such/file: No such file"),
        (closed, "Connection refused"),
    ] {
        let (status, _, log) = pmuscope(&["diff", &good, &side]);
        assert!(
            status > 0 && log.contains(cause) && !log.contains("secret"),
            "{log}"
        );
    }
}
