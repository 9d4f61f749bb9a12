//! Arm SPE's packets and records. Nothing here allocates, and a stream may be cut anywhere.

mod decoder;
mod layout;
mod packet;
mod record;

pub use decoder::Decoder;
pub use packet::{Field, Packet, packet};
pub use record::Record;

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(stream: &[u8], mut chunk_len: impl FnMut() -> usize) -> (Vec<Record>, u64) {
        let (mut decoder, mut records, mut rest) = (Decoder::default(), Vec::new(), stream);
        let mut batch = [Record::default(); 7];
        while let Some(mut chunk) = rest
            .split_off(..chunk_len().min(rest.len()))
            .filter(|chunk| !chunk.is_empty())
        {
            while let filled @ 1.. = decoder.fill(&mut chunk, &mut batch) {
                records.extend(&batch[..filled]);
            }
        }
        (records, decoder.damaged)
    }

    const PC: [u8; 9] = [0xB0, 0x10, 0, 0, 0, 0, 0, 0, 0x80];

    #[test]
    fn nothing_carries_over_and_extended_headers_are_read() {
        let rich = [
            &PC[..],
            &[
                0x20, 0x98, 7, 1, 0x21, 0x98, 9, 9, 0x9E, 5, 5, 0x43, 0, 0x49, 1, 0x65, 42, 0, 0,
                0, 1,
            ],
        ]
        .concat();
        let (records, damaged) = decode(&[&rich[..], &PC, &[1]].concat(), || 999);
        let fields = |record: &Record| {
            (
                record.get(Field::Total),
                record.get(Field::DataSource),
                record.get(Field::Context),
                record.operation(),
            )
        };
        assert_eq!(
            (fields(&records[0]), damaged),
            ((Some(263), Some(0), Some(42), Some((1, 1))), 0)
        );
        assert_eq!(
            (fields(&records[1]), records[1].pc()),
            ((None, None, None, None), 0x10)
        );
    }

    #[test]
    fn an_alignment_packet_skips_to_its_boundary() {
        let stream = [&PC[..], &[1, 0x23, 0, 0xEE, 0xEE, 0xEE, 0xEE], &PC, &[1]].concat();
        let (records, damaged) = decode(&stream, || 3);
        assert_eq!((records.len(), damaged), (2, 0));
    }

    #[test]
    fn damage_costs_only_its_own_record() {
        let stream = [
            &PC[..],
            &[0x06, 1],
            &PC,
            &[0x98, 1, 0],
            &PC,
            &[0x98, 2, 0, 1],
        ]
        .concat();
        let (records, damaged) = decode(&stream, || 999);
        assert_eq!(
            (
                records
                    .iter()
                    .map(|record| record.get(Field::Total))
                    .collect::<Vec<_>>(),
                damaged
            ),
            (vec![Some(2)], 2)
        );
    }

    #[test]
    fn any_cutting_of_any_stream_gives_the_same_records() {
        let mut rng = fastrand::Rng::with_seed(8);
        let shapes: [&[&[u8]]; 3] = [
            &[
                &[0xB0],
                &[0x49],
                &[0x52],
                &[0x98],
                &[0xB2],
                &[0x43],
                &[0x71],
            ],
            &[
                &[0x64],
                &[0x20, 0xB0],
                &[0x4A],
                &[0x72],
                &[0x99],
                &[0x21, 0xB4],
                &[0x71],
            ],
            &[
                &[0xB0],
                &[0xB1],
                &[0xB2],
                &[0xB3],
                &[0xB4],
                &[0x62],
                &[0x73],
                &[0x9A],
                &[0x71],
            ],
        ];
        for round in 0..200 {
            let mut stream = Vec::new();
            for header in (0..40)
                .flat_map(|_| shapes[rng.usize(..3)])
                .collect::<Vec<_>>()
            {
                stream.extend(*header);
                for _ in 0..1 << (header[header.len() - 1] >> 4 & 3) {
                    stream.push(rng.u8(..));
                }
                stream.resize(stream.len() + usize::from(rng.u8(..30) == 0), 0);
            }
            let len = stream.len();
            for _ in 0..round % 2 * 20 {
                stream[rng.usize(..len)] = rng.u8(..);
            }
            let whole = decode(&stream, || len);
            assert!(round % 2 == 1 || (whole.0.len(), whole.1) == (40, 0));
            assert_eq!(decode(&stream, || 1), whole);
            assert_eq!(decode(&stream, || rng.usize(1..200)), whole);
        }
    }
}
