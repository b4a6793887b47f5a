//! Serves one connection. Its first byte selects the mode:
//!
//! - `G` begins an HTTP request. HTTP/1.1 is kept alive and HTTP/1.0 is not.
//! - `E` echoes the rest.
//! - `I` discards all input, and `O` sends for as long as the peer reads.
//! - `P` repeats the pattern block for as long as the peer reads. `C` checks that the input repeats
//!   that block, and replies with the input's length.
//! - `H` reads a 32-bit length, echoes that many bytes, and leaves the connection open without a
//!   thread.
//! - `A` sends this end's address and the peer's.

use std::io::{self, BufRead, BufReader, Read, Write};

use usnet_tests::pattern::{BLOCK, check_blocks};

use super::TcpStream;

const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\nHello, world\n";
const BULK: usize = 128 * 1024;

pub(crate) fn serve_connection(stream: TcpStream) -> io::Result<()> {
    let (mut reader, mut writer) = (BufReader::new(&stream), &stream);
    let Some(&mode) = reader.fill_buf()?.first() else {
        return Ok(());
    };
    if mode == b'G' {
        return http(reader, writer);
    }
    reader.consume(1);
    match mode {
        b'C' => return writer.write_all(check_blocks(reader, |_| true)?.to_string().as_bytes()),
        b'H' => {
            let mut len = [0; 4];
            reader.read_exact(&mut len)?;
            io::copy(
                &mut reader.take(u32::from_be_bytes(len).into()),
                &mut writer,
            )?;
            std::mem::forget(stream);
            return Ok(());
        }
        _ => {}
    }
    let mut buffer = vec![0; BULK];
    loop {
        match mode {
            b'P' => writer.write_all(&BLOCK)?,
            b'O' => writer.write_all(&buffer)?,
            b'E' | b'I' => match reader.read(&mut buffer)? {
                0 => return Ok(()),
                len if mode == b'E' => writer.write_all(&buffer[..len])?,
                _ => {}
            },
            _ => {
                return writer.write_all(
                    format!("{} {}", stream.local_addr()?, stream.peer_addr()?).as_bytes(),
                );
            }
        }
    }
}

fn http(mut reader: impl BufRead, mut writer: impl Write) -> io::Result<()> {
    let (mut line, mut keep_alive) = (Vec::new(), true);
    while reader.read_until(b'\n', &mut line)? > 0 {
        keep_alive &= !line.ends_with(b" HTTP/1.0\r\n");
        if line == b"\r\n" {
            writer.write_all(RESPONSE)?;
            if !keep_alive {
                break;
            }
        }
        line.clear();
    }
    Ok(())
}
