//! `doctor --verify`, on the real kernel.

use serde_json::Value;

use crate::support::*;

/// The exit status, and the report.
fn verify(prefix: &[&str]) -> (Option<i32>, Value) {
    let finished = output(&[prefix, &[&binary(), "doctor", "--verify", "--json"]].concat());
    let report = serde_json::from_slice(&finished.stdout).unwrap();
    (finished.status.code(), report)
}

fn check<'a>(report: &'a Value, what: &str) -> &'a Value {
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks
        .find(|check| check["what"].as_str().unwrap().contains(what))
        .unwrap()
}

#[test]
fn right_numbers_pass_and_a_source_that_is_missing_is_skipped() {
    need!("root");
    let _alone = alone();
    let (status, report) = verify(&[]);
    assert_eq!(status, Some(0), "{report:#}");
    for what in ["page faults", "two functions"] {
        assert_eq!(check(&report, what)["verdict"], "passed", "{report:#}");
    }
    for check in report["checks"].as_array().unwrap() {
        let verdict = match check["measured"] {
            Value::Null => "skipped",
            _ => "passed",
        };
        assert_eq!(check["verdict"], verdict);
        assert_eq!(check["reason"].is_string(), verdict == "skipped");
    }
    let hostname = rustix::system::uname()
        .nodename()
        .to_str()
        .unwrap()
        .to_owned();
    let quoted = format!("\"{hostname}\"");
    assert!(report["host"]["kernel"].is_string() && !report.to_string().contains(&quoted));
}

#[test]
fn a_wrong_number_fails() {
    need!("root");
    let command = r#"cc -O1 -shared -fPIC -o "$out" "$in""#;
    let library = build("extra_faults.so", "extra_faults.c", command);
    let (status, report) = verify(&["env", &format!("LD_PRELOAD={library}")]);
    let faults = check(&report, "page faults");
    assert_eq!((status, &faults["verdict"]), (Some(1), &"failed".into()));
    assert_near(
        "the faults",
        faults["measured"].as_f64().unwrap(),
        5000.0,
        0.02,
    );
}
