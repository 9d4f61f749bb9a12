use super::*;

fn record(kind: u32, misc: u32, words: &[u64]) -> Vec<u8> {
    let header = u64::from(kind) | u64::from(misc) << 32 | (8 + 8 * words.len() as u64) << 48;
    [header]
        .iter()
        .chain(words)
        .flat_map(|word| word.to_le_bytes())
        .collect()
}

#[test]
fn fields_after_registers_and_stack_copies_are_found() {
    let fields = PERF_SAMPLE_IP
        | PERF_SAMPLE_TIME
        | PERF_SAMPLE_CALLCHAIN
        | PERF_SAMPLE_REGS_USER
        | PERF_SAMPLE_STACK_USER;
    let attr = Attr {
        regs_user: 0b101,
        ..Attr::default()
    }
    .sampling(fields | PERF_SAMPLE_WEIGHT_STRUCT | PERF_SAMPLE_CGROUP);
    let bytes = record(
        PERF_RECORD_SAMPLE,
        1,
        &[0x40, 99, 1, 0x41, 2, 7, 7, 8, 7, 8, 5 << 32 | 300, 12],
    );
    let Some(Record::Sample(sample)) = parse(&attr, &bytes) else {
        panic!()
    };
    assert_eq!(
        (sample.ip, sample.weight, sample.cgroup, sample.mode),
        (0x40, 300, Some(CgroupId(12)), CpuMode::Kernel)
    );
    assert_eq!(
        (time(&attr, &bytes), sample.callchain.get(0)),
        (Some(99), Some(0x41))
    );
    assert!((0..bytes.len()).all(|cut| parse(&attr, &bytes[..cut]).is_none()));
}

#[test]
fn a_preempting_switch_out_names_the_incoming_task() {
    let attr = Attr::default()
        .with(&[Flag::SampleIdAll])
        .sampling(PERF_SAMPLE_TID | PERF_SAMPLE_CPU);
    let misc = PERF_RECORD_MISC_SWITCH_OUT | PERF_RECORD_MISC_SWITCH_OUT_PREEMPT;
    let bytes = record(
        PERF_RECORD_SWITCH_CPU_WIDE,
        misc,
        &[6 << 32 | 5, 9 << 32 | 9, 3],
    );
    assert_eq!(
        parse(&attr, &bytes),
        Some(Record::Switch {
            cpu: Some(CpuId(3)),
            running: Some(Task { pid: 5, tid: 6 }),
            before: Some(Task { pid: 9, tid: 9 })
        })
    );
}

#[test]
fn the_quick_readers_agree_with_the_parser_on_any_bytes() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..50_000 {
        let mut attr = Attr {
            sample_type: rng.u64(..1 << 25),
            read_format: rng.u64(..32),
            flags: rng.u64(..),
            ..Attr::default()
        };
        attr.sample_type &= !u64::from(if rng.bool() {
            PERF_SAMPLE_ID
        } else {
            PERF_SAMPLE_IDENTIFIER
        });
        let words: Vec<_> = (0..rng.usize(..40))
            .map(|_| {
                if rng.u8(..8) == 0 {
                    rng.u64(..)
                } else {
                    rng.u64(..3)
                }
            })
            .collect();
        let bytes = record(
            if rng.bool() {
                PERF_RECORD_SAMPLE
            } else {
                rng.u32(..22)
            },
            rng.u16(..).into(),
            &words,
        );
        let (time, id) = (time(&attr, &bytes), id(&attr, &bytes));
        if let Some(Record::Sample(sample)) = parse(&attr, &bytes) {
            assert_eq!(
                (time.unwrap_or(0), id.unwrap_or(0)),
                (sample.time, sample.id)
            );
        }
    }
}

#[test]
fn a_trimmed_sample_reads_as_the_whole_one_and_other_records_stay_as_they_are() {
    let fields = PERF_SAMPLE_IP | PERF_SAMPLE_STACK_USER | PERF_SAMPLE_CGROUP;
    let attr = Attr::default().sampling(fields);
    let trimmed = |whole: &[u8]| {
        let mut bytes = vec![0xEE];
        append_trimmed(&attr, whole, &mut bytes);
        bytes.split_off(1)
    };
    let read = |bytes: &[u8]| match parse(&attr, bytes) {
        Some(Record::Sample(one)) => (one.mode, one.ip, one.stack.to_vec(), one.cgroup),
        other => panic!("{other:?}"),
    };
    for (filled, kept) in [(0, 8), (3, 8), (8, 8), (17, 24), (32, 32), (999, 32)] {
        let whole = record(PERF_RECORD_SAMPLE, 1, &[0x40, 32, 1, 2, 3, 4, filled, 12]);
        let bytes = trimmed(&whole);
        assert_eq!(read(&bytes), read(&whole));
        assert_eq!(bytes.len(), whole.len() - 32 + kept);
        assert_eq!(header(&bytes), Some((PERF_RECORD_SAMPLE, bytes.len())));
        assert!((0..whole.len()).all(|cut| trimmed(&whole[..cut]) == whole[..cut]));
    }
    let without_stack = record(PERF_RECORD_SAMPLE, 1, &[0x40, 0, 12]);
    let lost = record(PERF_RECORD_LOST, 1, &[0x40, 32, 1, 2, 3, 4, 0, 12]);
    for whole in [without_stack, lost] {
        assert_eq!(trimmed(&whole), whole);
    }
}
