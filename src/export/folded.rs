//! Profiles as folded stacks, one line for each: `main;parse;read 12`.

use std::io::{self, Write};
use std::sync::Arc;

use crate::model::{FoldedValue, Profile, Row, printable};

fn frame_name(name: &str) -> String {
    printable(name).replace(';', ":")
}

/// A profile's function names as they are written. Functions of different modules may share one.
struct Names<'a> {
    profile: &'a Profile,
    sorted: Vec<String>,
    /// For each function, its name's index in `sorted`.
    index_of_function: Vec<usize>,
}

impl<'a> Names<'a> {
    fn of(profile: &'a Profile) -> Self {
        let names = || {
            profile
                .functions
                .iter()
                .map(|function| frame_name(&function.name))
        };
        let mut sorted: Vec<String> = names().collect();
        sorted.sort_unstable();
        sorted.dedup();
        let index_of_function = names()
            .map(|name| sorted.partition_point(|other| *other < name))
            .collect();
        Self {
            profile,
            sorted,
            index_of_function,
        }
    }

    /// A row's stack as indexes into `sorted`, the root first.
    fn stack(&self, row: &Row) -> impl Iterator<Item = usize> {
        row.stack.iter().rev().map(|frame| {
            let function = self.profile.frames[*frame as usize].function;
            self.index_of_function[function as usize]
        })
    }
}

fn write_profile(
    out: &mut impl Write,
    profile: &Profile,
    cgroup: &str,
    prefix: &str,
) -> io::Result<()> {
    let by_samples = profile.sample_type.folded == FoldedValue::Samples;
    let names = Names::of(profile);
    let mut rows: Vec<&Row> = profile.rows_of(cgroup).collect();
    rows.sort_unstable_by(|a, b| names.stack(a).cmp(names.stack(b)));
    for same_stack in rows.chunk_by(|a, b| names.stack(a).eq(names.stack(b))) {
        let total = same_stack
            .iter()
            .map(|row| if by_samples { row.samples } else { row.weight })
            .fold(0, u64::saturating_add);
        if total == 0 {
            continue;
        }
        let mut separator = prefix;
        for index in names.stack(same_stack[0]) {
            out.write_all(separator.as_bytes())?;
            out.write_all(names.sorted[index].as_bytes())?;
            separator = ";";
        }
        writeln!(out, " {total}")?;
    }
    Ok(())
}

/// The number is the samples of a `cpu` session, and else the session's weight. Several sessions each get a root
/// frame. The text is never held whole, since it repeats long names in every line.
pub fn write(out: &mut impl Write, profiles: &[Arc<Profile>], cgroup: &str) -> io::Result<()> {
    if let [profile] = profiles {
        return write_profile(out, profile, cgroup, "");
    }
    let mut profiles: Vec<_> = profiles.iter().collect();
    profiles.sort_by_key(|profile| &profile.session);
    for profile in profiles {
        let root = frame_name(&profile.session) + ";";
        write_profile(out, profile, cgroup, &root)?;
    }
    Ok(())
}

pub fn encode(profiles: &[Arc<Profile>], cgroup: &str) -> String {
    let mut text = Vec::new();
    write(&mut text, profiles, cgroup).expect("writing to memory cannot fail");
    String::from_utf8(text).expect("only strings were written")
}
