//! Turns records into the bytes of one pcapng or pcap file.

use std::collections::BTreeMap;
use std::io;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use usnet_packet::MAX_FRAME_LEN;

use super::{Format, Options, Record};
use crate::log::printable;

/// The most links in one section of a pcapng file. Another section follows then.
const MAX_LINKS: usize = 4096;
/// The direction in an enhanced packet block's flags.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

pub(super) struct Encoder {
    snaplen: u32,
    /// For pcapng.
    section: Option<Section>,
}

struct Section {
    writer: PcapNgWriter<Vec<u8>>,
    /// The number of each link that has been described.
    links: BTreeMap<String, u32>,
}

fn classic(snaplen: u32, bytes: &mut Vec<u8>) -> io::Result<PcapWriter<&mut Vec<u8>>> {
    let header = PcapHeader {
        snaplen,
        ..PcapHeader::default()
    };
    PcapWriter::with_header(bytes, header).map_err(io::Error::other)
}

impl Encoder {
    /// Appends the start of a file to `bytes`.
    pub(super) fn begin(options: &Options, bytes: &mut Vec<u8>) -> io::Result<Self> {
        let most = MAX_FRAME_LEN as u32;
        let snaplen = options.filter().snap_length.map_or(most, |n| n.min(most));
        let section = match options.format {
            Some(Format::Pcap) => classic(snaplen, bytes).map(|_| None)?,
            Some(Format::Pcapng) | None => {
                let mut section = Section::begin(snaplen)?;
                bytes.append(section.writer.get_mut());
                Some(section)
            }
        };
        Ok(Self { snaplen, section })
    }

    pub(super) fn add(&mut self, record: &Record<'_>, bytes: &mut Vec<u8>) -> io::Result<()> {
        let kept = &record.bytes[..record.bytes.len().min(self.snaplen as usize)];
        let Some(section) = &mut self.section else {
            // pcap-file writes a packet only after a header.
            let (mut file, packet) = (
                Vec::new(),
                PcapPacket::new(record.time, record.length, kept),
            );
            let packet = packet.map_err(io::Error::other)?;
            let length = classic(self.snaplen, &mut file)?.write_packet(&packet);
            bytes.extend(&file[file.len() - length.map_err(io::Error::other)?..]);
            return Ok(());
        };
        if section.links.len() == MAX_LINKS {
            *section = Section::begin(self.snaplen)?;
        }
        let frame = EnhancedPacketBlock {
            interface_id: section.link(record.source, self.snaplen)?,
            timestamp: record.time,
            original_len: record.length,
            data: kept.into(),
            options: vec![
                EnhancedPacketOption::Flags(if record.inbound { INBOUND } else { OUTBOUND }),
                EnhancedPacketOption::Common(CommonOption::Comment(printable(record.note).into())),
            ],
        };
        section
            .writer
            .write_pcapng_block(frame)
            .map_err(io::Error::other)?;
        bytes.append(section.writer.get_mut());
        Ok(())
    }
}

impl Section {
    fn begin(snaplen: u32) -> io::Result<Self> {
        let mut section = Self {
            writer: PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?,
            links: BTreeMap::new(),
        };
        // libpcap opens no file that describes none, even if it has no frame.
        section.link("usnetd", snaplen).map(|_| section)
    }

    fn link(&mut self, name: &str, snaplen: u32) -> io::Result<u32> {
        if let Some(&number) = self.links.get(name) {
            return Ok(number);
        }
        let nanoseconds = InterfaceTsResolution::new(false, 9).map_err(io::Error::other)?;
        let link = InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen,
            options: vec![
                InterfaceDescriptionOption::IfName(printable(name).into()),
                InterfaceDescriptionOption::IfTsResol(nanoseconds),
            ],
        };
        self.writer
            .write_pcapng_block(link)
            .map_err(io::Error::other)?;
        let number = self.links.len() as u32;
        self.links.insert(name.into(), number);
        Ok(number)
    }
}
