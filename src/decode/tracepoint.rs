//! Tracepoint formats, from tracefs or a recording. Fields move between kernels, so they are found by name.

use super::Reader;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    offset: usize,
    size: usize,
}

impl Field {
    /// The field's bits in a sample's raw data.
    #[inline]
    pub fn read(self, raw: &[u8]) -> Option<u64> {
        let mut reader = Reader::at(raw, self.offset);
        match self.size {
            2 => reader.u16().map(u64::from),
            4 => reader.u32().map(u64::from),
            8 => reader.u64(),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Format {
    pub id: u64,
    /// Without the system.
    pub name: String,
    fields: Vec<(String, Field)>,
}

/// One line such as `field:pid_t pid; offset:24; size:4; signed:1;`.
fn field(line: &str) -> Option<(String, Field)> {
    let part = |key| {
        line.split(';')
            .find_map(|part| part.trim().strip_prefix(key))
    };
    let name = part("field:")?.rsplit(' ').next()?.split('[').next()?;
    Some((
        name.to_owned(),
        Field {
            offset: part("offset:")?.parse().ok()?,
            size: part("size:")?.parse().ok()?,
        },
    ))
}

impl Format {
    pub fn parse(text: &str) -> Option<Self> {
        let value = |key| {
            text.lines()
                .find_map(|line| line.strip_prefix(key))
                .map(str::trim)
        };
        Some(Self {
            id: value("ID:")?.parse().ok()?,
            name: value("name:")?.to_owned(),
            fields: text.lines().filter_map(field).collect(),
        })
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        let (_, field) = self.fields.iter().find(|(own, _)| own == name)?;
        Some(*field)
    }
}

fn skip_string(reader: &mut Reader) -> Option<()> {
    reader.take(reader.c_string().len() + 1)?;
    Some(())
}

/// The content of one file of tracefs, which follows its length.
fn file<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    let len = reader.u64()?;
    reader.take(usize::try_from(len).ok()?)
}

/// The formats in the tracing data of a perf.data file.
pub fn recorded(bytes: &[u8]) -> Option<Vec<Format>> {
    let reader = &mut Reader(bytes.strip_prefix(b"\x17\x08\x44tracing")?);
    skip_string(reader)?; // the version
    let _byte_order_and_size_of_long = reader.u16()?;
    let _page_size = reader.u32()?;
    for _header_page_and_event in 0..2 {
        skip_string(reader)?;
        file(reader)?;
    }
    for _ftrace_format in 0..reader.u32()? {
        file(reader)?;
    }
    let mut formats = Vec::new();
    for _system in 0..reader.u32()? {
        skip_string(reader)?;
        for _ in 0..reader.u32()? {
            formats.extend(Format::parse(&String::from_utf8_lossy(file(reader)?)));
        }
    }
    Some(formats)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_by_name_wherever_it_lies() {
        let text = "name: sched_wakeup\nID: 7\nformat:\n\tfield:int common_pid;\toffset:0;\tsize:4;\tsigned:1;\n\
                    \tfield:__data_loc char[] comm;\toffset:4;\tsize:4;\n\tfield:pid_t pid;\toffset:9;\tsize:2;\n";
        let format = Format::parse(text).unwrap();
        let read = |name| format.field(name)?.read(&[1, 0, 0, 0, 2, 0, 0, 0, 9, 3, 1]);
        assert_eq!(
            (format.id, read("pid"), read("comm"), read("prio")),
            (7, Some(259), Some(2), None)
        );
    }

    #[test]
    fn no_field_reaches_past_the_data() {
        let pieces = &[
            "field:int x;",
            "offset:",
            "size:",
            "8",
            "4",
            ";",
            "\n",
            "99999999999999999999",
            "offset:6;",
            "size:4;",
        ];
        for text in crate::syntax::jumbles(pieces) {
            let field = Format::parse(&format!("name: a\nID: 1\n{text}"))
                .unwrap()
                .field("x");
            assert!(field.is_none_or(
                |field| field.read(&[0; 8]).is_none() || field.offset + field.size <= 8
            ));
        }
    }
}
