//! A perf.data file, in file or pipe format. Neither its records nor its AUX data are held whole.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::decode::perf_file::{self, AuxTrace, MAGIC, Metadata, PIPE_HEADER_LEN, feature, kind};
use crate::decode::record::{self, HEADER_LEN};
use crate::decode::{Reader, Words};

const FILE_HEADER_LEN: u64 = 104;
const BIG_ENDIAN_MAGIC: &[u8] = b"2ELIFREP";
/// A section's place is an offset and a length.
const SECTION_PLACE_LEN: usize = 16;
/// The first version of `perf_event_attr`, and the place of its ids.
const MIN_ATTR_ENTRY_LEN: usize = 64 + SECTION_PLACE_LEN;
const MAX_SECTION_LEN: u64 = 64 << 20;
const MAX_AUX_CHUNKS: usize = 4 << 20;
/// No record type is this large, so one that is marks damage.
const RECORD_TYPES: Range<u32> = 1..128;

/// An AUXTRACE record, with the place of its data in the file.
pub struct AuxChunk {
    pub header: AuxTrace,
    pub data: Range<u64>,
}

/// One record of the file.
pub struct FileRecord<'a> {
    pub kind: u32,
    pub bytes: &'a [u8],
    /// The place of the data that follows some of perf's own records.
    payload: Range<u64>,
}

pub struct PerfData {
    pub file: Arc<File>,
    records: Range<u64>,
    pub metadata: Metadata,
    /// What is wrong with the file, though some of it can be read.
    pub warnings: Vec<String>,
    pub aux_chunks: Vec<AuxChunk>,
}

/// The words of the file format's header that follow the magic.
struct FileHeader {
    attr_entry_len: u64,
    attrs_offset: u64,
    attrs_len: u64,
    records_offset: u64,
    records_len: u64,
    /// A bit for each feature section.
    features: u64,
}

impl FileHeader {
    fn parse(words: Words) -> Option<Self> {
        Some(Self {
            attr_entry_len: words.get(1)?,
            attrs_offset: words.get(2)?,
            attrs_len: words.get(3)?,
            records_offset: words.get(4)?,
            records_len: words.get(5)?,
            features: words.get(8).unwrap_or(0),
        })
    }
}

fn read_section(file: &File, offset: u64, len: u64) -> Option<Vec<u8>> {
    if len > MAX_SECTION_LEN || len > file.metadata().ok()?.len() {
        return None;
    }
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, offset).ok()?;
    Some(bytes)
}

fn read_section_at(file: &File, place: &[u8]) -> Option<Vec<u8>> {
    let mut place = Reader(place);
    read_section(file, place.u64()?, place.u64()?)
}

/// Hands over each record of a range. An error is the offset of the damage.
fn walk(mut file: &File, records: Range<u64>, mut each: impl FnMut(FileRecord)) -> Result<(), u64> {
    let mut offset = records.start;
    file.seek(SeekFrom::Start(offset)).map_err(|_| offset)?;
    let mut reader = BufReader::with_capacity(32 << 10, file);
    let mut buffer = vec![0; usize::from(u16::MAX)];
    while offset < records.end {
        reader
            .read_exact(&mut buffer[..HEADER_LEN])
            .map_err(|_| offset)?;
        let (kind, size) = record::header(&buffer).ok_or(offset)?;
        if size < HEADER_LEN || !RECORD_TYPES.contains(&kind) {
            return Err(offset);
        }
        reader
            .read_exact(&mut buffer[HEADER_LEN..size])
            .map_err(|_| offset)?;
        let bytes = &buffer[..size];
        let payload_start = offset + size as u64;
        let payload_len = perf_file::payload_len(bytes).ok_or(offset)?;
        let present = payload_len.min(records.end.saturating_sub(payload_start));
        each(FileRecord {
            kind,
            bytes,
            payload: payload_start..payload_start + present,
        });
        if present < payload_len {
            return Err(offset);
        }
        if payload_len > 0 {
            reader
                .seek_relative(payload_len as i64)
                .map_err(|_| offset)?;
        }
        offset = payload_start + payload_len;
    }
    Ok(())
}

/// Copies a pipe to a temporary file, since a recording is read more than once. What is no recording is not read on.
fn spool(mut pipe: impl Read) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    let mut magic = Vec::new();
    pipe.by_ref()
        .take(MAGIC.len() as u64)
        .read_to_end(&mut magic)?;
    io::copy(&mut &magic[..], &mut file)?;
    if magic == MAGIC {
        io::copy(&mut pipe, &mut file)?;
    }
    Ok(file)
}

fn open_or_spool(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return spool(io::stdin());
    }
    let file = File::open(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        spool(file)
    }
}

impl PerfData {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, String> {
        let file = open_or_spool(path).map_err(|error| error.to_string())?;
        let len = file.metadata().map_err(|error| error.to_string())?.len();
        let header = read_section(&file, 0, len.min(FILE_HEADER_LEN)).unwrap_or_default();
        if header.starts_with(BIG_ENDIAN_MAGIC) {
            return Err("the recording is of a big-endian machine, which is not supported".into());
        }
        let after_magic = header.strip_prefix(MAGIC);
        let words =
            Words::new(after_magic.ok_or("not a perf.data file: it lacks PERFILE2 at offset 0")?);
        let mut data = Self {
            file: Arc::new(file),
            records: PIPE_HEADER_LEN..len,
            metadata: Metadata::default(),
            warnings: Vec::new(),
            aux_chunks: Vec::new(),
        };
        let is_pipe_format = words.get(0) == Some(PIPE_HEADER_LEN);
        if !is_pipe_format && data.read_header(words).is_none() {
            let before = words.get(4).unwrap_or(len).min(len);
            return Err(format!(
                "the header or its events are cut or damaged, before offset {before}"
            ));
        }
        let damage = data.read_own_records()?;
        if data.metadata.events.is_empty() {
            let before = damage.unwrap_or(len);
            return Err(format!(
                "the recording describes no event before offset {before}"
            ));
        }
        if let Some(offset) = damage {
            data.warnings.push(format!(
                "the recording is cut or damaged at offset {offset}; only what lies before was read"
            ));
        }
        Ok(data)
    }

    fn read_header(&mut self, words: Words) -> Option<()> {
        let header = FileHeader::parse(words)?;
        self.read_events(&header)?;
        self.records.start = header.records_offset;
        // A perf that was killed never wrote the length of its records, nor the features after them.
        if header.records_len > 0 {
            self.records.end = header.records_offset.checked_add(header.records_len)?;
            self.read_features(header.features);
        }
        Some(())
    }

    fn read_events(&mut self, header: &FileHeader) -> Option<()> {
        let entry_len = usize::try_from(header.attr_entry_len).ok()?;
        if entry_len < MIN_ATTR_ENTRY_LEN {
            return None;
        }
        let entries = read_section(&self.file, header.attrs_offset, header.attrs_len)?;
        let mut id_bytes = 0;
        for entry in entries.chunks_exact(entry_len) {
            let ids = read_section_at(&self.file, &entry[entry_len - SECTION_PLACE_LEN..])?;
            id_bytes += ids.len() as u64;
            if id_bytes > MAX_SECTION_LEN {
                return None;
            }
            self.metadata
                .add_event(perf_file::attr(entry)?, Words::new(&ids))?;
        }
        Some(())
    }

    /// The places of the feature sections follow the records, in the order of their bits.
    fn read_features(&mut self, features: u64) {
        let mut first_damage = None;
        let present = (0..u64::from(u64::BITS)).filter(|id| features >> id & 1 == 1);
        for (index, id) in (0..).zip(present) {
            let offset = self
                .records
                .end
                .saturating_add(index * SECTION_PLACE_LEN as u64);
            if feature::READ.contains(&id) && self.read_feature(id, offset).is_none() {
                first_damage.get_or_insert(offset);
            }
        }
        if let Some(offset) = first_damage {
            self.warnings.push(format!(
                "the description of the recording is cut or damaged at offset {offset}"
            ));
        }
    }

    fn read_feature(&mut self, id: u64, place_offset: u64) -> Option<()> {
        let place = read_section(&self.file, place_offset, SECTION_PLACE_LEN as u64)?;
        self.metadata
            .add_feature(id, &read_section_at(&self.file, &place)?)
    }

    /// `None` if the record is damaged.
    fn read_own_record(&mut self, record: &FileRecord) -> Option<()> {
        let payload = record.payload.clone();
        match record.kind {
            kind::AUXTRACE if self.aux_chunks.len() >= MAX_AUX_CHUNKS => None,
            kind::AUXTRACE => {
                let header = AuxTrace::parse(record.bytes)?;
                self.aux_chunks.push(AuxChunk {
                    header,
                    data: payload,
                });
                Some(())
            }
            kind::TRACING_DATA => {
                let bytes = read_section(&self.file, payload.start, payload.end - payload.start)?;
                self.metadata.add_feature(feature::TRACING_DATA, &bytes)
            }
            _ => self.metadata.add_record(record.bytes),
        }
    }

    /// Takes in perf's own records, wherever they lie. Returns the offset at which damage ends the file.
    fn read_own_records(&mut self) -> Result<Option<u64>, String> {
        let mut is_compressed = false;
        let mut first_damaged = None;
        let file = self.file.clone();
        let walked = walk(&file, self.records.clone(), |record| match record.kind {
            ..kind::FIRST => {}
            kind::COMPRESSED | kind::COMPRESSED2 => is_compressed = true,
            _ => {
                if self.read_own_record(&record).is_none() {
                    first_damaged.get_or_insert(record.payload.start - record.bytes.len() as u64);
                }
            }
        });
        if is_compressed {
            return Err("the recording is compressed; record it without -z".into());
        }
        if self
            .metadata
            .aux_kind
            .is_some_and(|kind| kind != Metadata::AUX_SPE)
        {
            self.warnings
                .push("the recording's AUX data is not Arm SPE, and was not read".into());
        }
        if let Some(offset) = first_damaged {
            self.warnings
                .push(format!("the record at offset {offset} is damaged"));
        }
        Ok(walked.err())
    }

    /// Hands over each record up to any damage, which [`Self::warnings`] tells of.
    pub fn for_each_record(&self, each: impl FnMut(FileRecord)) {
        let _ = walk(&self.file, self.records.clone(), each);
    }
}
