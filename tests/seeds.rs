//! Writes the first inputs of the fuzz targets. `fuzz/run` calls it.

mod support;

use support::records::{Fields, Spe, bytes, padded, pair, record};
use support::*;

const FORMATS: [&str; 4] = [
    "name: sched_switch\nID: 1\nfield:int prev_pid;offset:0;size:4;\nfield:long prev_state;offset:8;size:8;\nfield:int next_pid;offset:4;size:4;",
    "name: sched_wakeup\nID: 2\nfield:int pid;offset:0;size:4;",
    "name: sys_enter\nID: 3\nfield:long id;offset:8;size:8;",
    "name: sys_exit\nID: 4\nfield:long id;offset:8;size:8;",
];

fn seed(target: &str, content: impl AsRef<[u8]>) {
    write(
        repository(&format!(
            "fuzz/.crate/corpus/{target}/{:08x}",
            crc32fast::hash(content.as_ref())
        )),
        content,
    );
}

fn tracing_data() -> Vec<u8> {
    let head = [
        &b"\x17\x08\x44tracing0.6\0\0\x08\0\x10\0\0"[..],
        &[0; 22],
        &[1, 0, 0, 0],
        b"s\0",
        &[4, 0, 0, 0],
    ]
    .concat();
    let mut data: Vec<_> = head
        .into_iter()
        .chain(
            FORMATS
                .iter()
                .flat_map(|text| [bytes(&[text.len() as u64]), text.as_bytes().into()].concat()),
        )
        .collect();
    data.resize(data.len().next_multiple_of(8), 0);
    data
}

/// A recording in pipe format, with an event of every kind but SPE.
fn piped() -> Vec<u8> {
    let (data, mut out) = (tracing_data(), [b"PERFILE2", &bytes(&[16])[..]].concat());
    out.extend([record(66, 0, &bytes(&[data.len() as u64])), data].concat());
    for (id, (pmu, config, more)) in (1..).zip([
        (2, 1, 0x420),
        (2, 2, 0x400),
        (2, 3, 0x400),
        (2, 4, 0x400),
        (0, 0, 0x120),
        (0, 0, 0x800),
        (4, 0, 0xC000),
    ]) {
        let attr = pmuscope::model::Attr {
            sample_type: 0x21_0087 | more,
            flags: 1 << 18,
            ..pmuscope::model::Attr::new(pmu, config)
        };
        let (encoded, task) = (
            capture::attr_bytes(&attr),
            Fields {
                id,
                pid: 5,
                tid: 5,
                ip: 0x1010,
                weight: 40,
                data_source: 0x142,
                cgroup: 9,
                ..Fields::default()
            },
        );
        let sample = |time: u64| {
            Fields {
                time,
                raw: bytes(&[pair(5, 5), time % 2]),
                callchain: vec![-512i64 as u64, 0x1010, 0x1020],
                branches: vec![[0x1010, 0x1020, 1]],
                ..task.clone()
            }
            .sample(&attr)
        };
        let mapping = task.other(
            &attr,
            10,
            2,
            &[
                bytes(&[pair(5, 5), 0x1000, 0x1000, 0, 0, 0, 0, 0]),
                padded("/a"),
            ]
            .concat(),
        );
        let others = [
            (19, [bytes(&[9]), padded("/g")].concat()),
            (7, bytes(&[pair(6, 5), pair(6, 5), 0])),
            (2, bytes(&[id, 1])),
        ];
        out.extend(
            [
                record(64, 0, &[&encoded[..], &bytes(&[id])].concat()),
                mapping.clone(),
                sample(id),
                sample(id + 11),
            ]
            .concat(),
        );
        out.extend(
            others
                .iter()
                .flat_map(|(kind, body)| task.other(&attr, *kind, 0, body)),
        );
        [sample(1), mapping]
            .iter()
            .for_each(|record| seed("perf_record", [&encoded[..], record].concat()));
    }
    out
}

#[test]
fn every_target_gets_its_seeds() {
    let folder = folder();
    let place = folder.path().display();
    for flag in [true, false] {
        capture::Capture {
            records: 1000,
            program: work(),
            context_packets: flag,
            new_info: flag,
            false_sharing: true,
            period: None,
        }
        .write(&folder.path().join("spe"));
        seed(
            "perf_file",
            &std::fs::read(folder.path().join("spe")).unwrap()[..4000],
        );
        seed(
            "spe",
            Spe {
                source: flag.then_some(8),
                context: flag.then_some(7),
                ..Spe::default()
            }
            .times(4),
        );
        seed(
            "tscpu",
            bytes(&std::array::from_fn::<_, 38, _>(|word| {
                if word == 0 { 0xABAB_ABAB } else { 0x11 }
            }))[..if flag { 304 } else { 184 }]
                .repeat(3),
        );
    }
    seed("perf_file", piped());
    assert_eq!(
        replay(&[&write(folder.path().join("piped"), piped())])
            .all("session_info", &[])
            .len(),
        5
    );
    let recording = folder.path().join("spe").display().to_string();
    seed(
        "profile",
        shell(&format!("{} replay --format folded {recording}", binary())),
    );
    let pprof = format!("{} replay --format pprof {recording} | gunzip", binary());
    seed("profile", output(&["sh", "-c", &pprof]).stdout);
    [tracing_data(), FORMATS[1].into()]
        .iter()
        .for_each(|content| seed("tracepoint", content));
    seed("perf_map", "1000 20 first\n0x1008 0x8 JS:*second a.js:1\n");
    [
        "cycles:u",
        "r11",
        "cpu/event=0x3c,name='x',edge/kp",
        "sched:sched_switch",
        "0-3,8",
        "/a/**/{b,c}*",
    ]
    .iter()
    .for_each(|text| seed("event", text));
    // A Go function with its check for room on the stack.
    seed(
        "probe_sites",
        b"\x49\x3b\x66\x10\x76\x03\x55\x5d\xc3\xe8\x00\x10\x00\x00\xeb\xf0",
    );
    seed("formula", "max(0, a - page-faults) / (b + 1e6) * -2");
    seed(
        "config",
        std::fs::read(repository("config.example.yaml")).unwrap(),
    );
    seed("config", "a: &a {b: '${PATH:-x}'}\nsessions: [{<<: *a}]");
    // The header, the names, the table of two functions and their entries, as Go lays them out.
    write(
        folder.path().join("go"),
        [
            bytes(&[
                pair(0xFFFF_FFF1, 0x0801_0000),
                2,
                0,
                0x200,
                72,
                88,
                88,
                88,
                88,
            ]),
            padded("main.a\0main.b"),
            bytes(&[pair(0, 24), pair(0x80, 32), 0x200, 0, pair(0x80, 7)]),
        ]
        .concat(),
    );
    write(
        folder.path().join("a.cpp"),
        "int puts(); inline int twice(int a) { return 2 * a + puts(); } int outer(int a) { return twice(a) + 1; }",
    );
    shell(&format!(
        "cd {place}; c++ -O2 -g -shared -fPIC -nostdlib -Wl,-z,noseparate-code -o plain a.cpp; xz -k plain; objcopy --compress-debug-sections plain packed
         objcopy -S --add-section .gopclntab=go plain golang; objcopy -S --add-section .gnu_debugdata=plain.xz --add-gnu-debuglink=plain plain mini"
    ));
    for name in ["plain", "packed", "golang", "mini"] {
        let file = std::fs::read(folder.path().join(name)).unwrap();
        seed("elf", &file);
        seed("unwind", &file);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for service in 0..8 {
        for edit_bytes in [0, 2000, 20_000] {
            let edits = std::iter::repeat_with(|| random.u8(..)).take(edit_bytes);
            seed(
                "runtimes",
                Vec::from_iter([service, 0].into_iter().chain(edits)),
            );
        }
    }
    for file in ["cgroup", "maps", "mountinfo", "stat", "status"] {
        let text = std::fs::read(format!("/proc/self/{file}")).unwrap();
        seed("node_text", text);
    }
    let id = "a".repeat(64);
    for text in [
        &format!(
            "/kubepods.slice/kubepods-pod{}.slice/crio-{id}.scope",
            &id[..32]
        ),
        "/machine.slice/machine-qemu\\x2d1\\x2dweb.scope",
        "application/openmetrics-text;version=1.0.0;q=0.5,gzip;q=1",
        "now-1h30m",
        "2026-01-02T03:04:05+06:00",
    ] {
        seed("node_text", text);
    }
    // The header, a load with its name, and a move.
    let header = bytes(&[pair(0x4A69_5444, 1), pair(40, 62), 0, 0, 0]);
    let load = bytes(&[pair(0, 64), 0, 0, 0, 0x1000, 0x20, 1, 0x66]);
    let moved = bytes(&[pair(1, 64), 0, 0, 0, 0x1000, 0x2000, 0x20, 1]);
    seed("jitdump", [header, load, moved].concat());
}
