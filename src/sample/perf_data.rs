//! A perf.data file in file or pipe format, or the folder that `perf record --threads` writes.
//! Neither its records nor its AUX data are held whole.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;

use super::file_records::{FileRecord, Records};
use crate::decode::perf_file::{self, AuxTrace, MAGIC, Metadata, PIPE_HEADER_LEN, feature, kind};
use crate::decode::{Reader, Words};
use crate::symbols::open_regular;

const FILE_HEADER_LEN: u64 = 104;
const BIG_ENDIAN_MAGIC: &[u8] = b"2ELIFREP";
/// A section's place is an offset and a length.
const SECTION_PLACE_LEN: usize = 16;
/// The first version of `perf_event_attr`, and the place of its ids.
const MIN_ATTR_ENTRY_LEN: usize = 64 + SECTION_PLACE_LEN;
const MAX_SECTION_LEN: u64 = 64 << 20;
const MAX_AUX_CHUNKS: usize = 4 << 20;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const MAX_UNZIPPED: u64 = 64 << 30;
const MAX_THREAD_FILES: usize = 4096;

/// An AUXTRACE record, with the place of its data in the file.
pub struct AuxChunk {
    pub header: AuxTrace,
    pub data: Range<u64>,
}

pub struct PerfData {
    pub file: Arc<File>,
    records: Range<u64>,
    thread_files: Vec<File>,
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

/// Copies a pipe to a temporary file, since a recording is read more than once. What is no recording is not read on.
fn spool(mut pipe: impl Read) -> io::Result<File> {
    let mut magic = Vec::new();
    pipe.by_ref()
        .take(MAGIC.len() as u64)
        .read_to_end(&mut magic)?;
    let mut whole = magic.chain(pipe);
    let mut file = tempfile::tempfile()?;
    if magic.starts_with(GZIP_MAGIC) {
        let mut content = MultiGzDecoder::new(whole);
        if io::copy(&mut content.by_ref().take(MAGIC.len() as u64), &mut file).is_ok()
            && read_section(&file, 0, MAGIC.len() as u64).is_some_and(|start| start == MAGIC)
        {
            // What a cut or damaged file still gives is read as a cut recording.
            if let Err(error) = io::copy(&mut content.take(MAX_UNZIPPED), &mut file) {
                tracing::warn!("the gzipped recording could not be unpacked to its end: {error}");
            }
        }
    } else if magic == MAGIC {
        io::copy(&mut whole, &mut file)?;
    }
    Ok(file)
}

/// The `data.N` files beside a header, which hold what each thread of `perf record --threads` read.
fn open_thread_files(folder: &Path) -> io::Result<Vec<File>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("data."));
        if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
            if files.len() == MAX_THREAD_FILES {
                return Err(io::Error::other("it has more than 4,096 data files"));
            }
            files.push(open_regular(&entry.path())?);
        }
    }
    Ok(files)
}

fn open_or_spool(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return spool(io::stdin());
    }
    let file = File::open(path)?;
    let is_gzipped = || read_section(&file, 0, 2).is_some_and(|start| start == GZIP_MAGIC);
    if file.metadata()?.is_file() && !is_gzipped() {
        Ok(file)
    } else {
        spool(file)
    }
}

impl PerfData {
    pub fn is_folder_of_threads(path: &Path) -> bool {
        let header = open_regular(&path.join("data")).ok();
        let magic = header.and_then(|file| read_section(&file, 0, MAGIC.len() as u64));
        magic.is_some_and(|magic| magic == MAGIC)
    }

    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, String> {
        if !path.is_dir() {
            return Self::open_file(path);
        }
        let mut data = Self::open_file(&path.join("data"))?;
        data.thread_files = open_thread_files(path).map_err(|error| error.to_string())?;
        for file in &data.thread_files {
            let mut records = Records::of_whole(file);
            while records.next().is_some() {}
            if let Some(offset) = records.damage {
                data.warnings.push(format!(
                    "a data file is cut or damaged at offset {offset}; only what lies before was read"
                ));
            }
        }
        Ok(data)
    }

    fn open_file(path: &Path) -> Result<Self, String> {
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
            thread_files: Vec::new(),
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
        let damage = data.read_own_records();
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
    fn read_own_records(&mut self) -> Option<u64> {
        let mut first_damaged = None;
        let file = self.file.clone();
        let mut records = Records::new(&file, self.records.clone());
        while let Some(record) = records.next() {
            if record.kind >= kind::FIRST && self.read_own_record(&record).is_none() {
                let start = record
                    .payload
                    .start
                    .saturating_sub(record.bytes.len() as u64);
                first_damaged.get_or_insert(start);
            }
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
        records.damage
    }

    /// Hands over each record up to any damage, which [`Self::warnings`] tells of. `each` returns the record's time.
    ///
    /// The files of threads take turns, the one that is furthest behind first, so their records come nearly in order.
    pub fn for_each_record(&self, mut each: impl FnMut(FileRecord) -> Option<u64>) {
        let mut records = Records::new(&self.file, self.records.clone());
        while let Some(record) = records.next() {
            each(record);
        }
        let mut files: Vec<_> = self.thread_files.iter().map(Records::of_whole).collect();
        let mut turns: BinaryHeap<_> = (0..files.len()).map(|index| Reverse((0, index))).collect();
        while let Some(Reverse((reached, index))) = turns.pop() {
            if let Some(record) = files[index].next() {
                // One file's round says nothing of the others.
                let time = match record.kind {
                    kind::FINISHED_ROUND => None,
                    _ => each(record),
                };
                turns.push(Reverse((time.unwrap_or(reached), index)));
            }
        }
    }
}
