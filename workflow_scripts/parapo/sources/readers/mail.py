"""Read email messages and mailboxes."""

import io
import mimetypes
import re
from email import message_from_bytes, policy
from email.message import Message
from functools import partial

from parapo.sources.readers import limits, streams
from parapo.sources.readers.encoding import decode_text, normalize_line_ends
from parapo.sources.readers.entries import EmbeddedFile, InputFile, ReaderOutput, Supplement, Unread
from parapo.sources.readers.markup import build_markup_supplement, extract_html_text

_ENVELOPE_TIME = re.compile(rb"\d:\d\d")


def _get_payload(part: Message) -> bytes:
    payload = part.get_payload(decode=True)
    return payload if isinstance(payload, bytes) else b""


def _decode_part(part: Message) -> str:
    """Return the text of the MIME `part`, decoded with the help of its declared charset."""
    payload, charset = _get_payload(part), part.get_content_charset()
    # These encodings use only ASCII bytes, so the payload would pass as UTF-8.
    if charset and charset.startswith(("iso-2022", "utf-7", "utf-16")):
        return normalize_line_ends(payload.decode(charset))
    return decode_text(payload, charset)


def read_email(source: InputFile) -> ReaderOutput:
    """Yield a MIME message's body, then its headers, its other parts and its source."""
    data = streams.read_document_bytes(source)
    message = message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=policy.default)
    body = message.get_body(("plain", "html"))
    if body is not None:
        text = _decode_part(body)
        yield source.build_document(extract_html_text(text) if body.get_content_subtype() == "html" else text)
    if headers := [
        f"{name}: {value}"
        for part in message.walk()
        if "subject" in part or "from" in part
        for name, value in part.items()
    ]:
        yield Supplement("headers", "\n".join(headers))
    for part_number, part in enumerate(message.walk()):
        if part is body and part.get_content_subtype() == "html":
            yield build_markup_supplement(text, "body/markup")
        elif part is not body and not part.is_multipart():
            file_name = part.get_filename()
            is_inline_text = not file_name and part.get_content_maintype() == "text"
            name = file_name or f"part-{part_number}{mimetypes.guess_extension(part.get_content_type()) or ''}"
            content = _decode_part(part).encode() if is_inline_text else _get_payload(part)
            yield EmbeddedFile(name, io.BytesIO(content), is_attachment=True)
    # The parts of a message may have different encodings.
    yield build_markup_supplement(normalize_line_ends(data.decode(errors="replace")))


def read_mailbox(source: InputFile) -> ReaderOutput:
    """Yield each message of an mbox file. Unlike `mailbox.mbox`, this streams compressed files and limits sizes."""
    message, message_number, previous_line = bytearray(), 1, b""
    with streams.open_decompressed(source.path) as file:
        for line in iter(partial(file.readline, limits.MAX_DOCUMENT_BYTES + 1), b""):
            if line.startswith(b"From ") and previous_line.isspace() and _ENVELOPE_TIME.search(line):
                yield EmbeddedFile(f"{message_number}.eml", io.BytesIO(message))
                message, message_number = bytearray(), message_number + 1
            message += line[1:] if line.startswith(b">From ") else line
            limits.check_document_size(f"{source.name}/{message_number}.eml", len(message))
            previous_line = line
    yield EmbeddedFile(f"{message_number}.eml", io.BytesIO(message))


def read_outlook_message(source: InputFile) -> ReaderOutput:
    """Yield the body of an Outlook .msg file, then its headers, its HTML body and its attachments."""
    from oxmsg import Message as OutlookMessage

    message = OutlookMessage.load(streams.read_file_bytes(source))
    if text := message.body or extract_html_text(message.html_body or ""):
        yield source.build_document(normalize_line_ends(text))
    else:
        yield Unread("body", "no plain-text or HTML body", may_hold_text=True)
    recipients = [f"{recipient.name} {recipient.email_address}" for recipient in message.recipients]
    yield Supplement("headers", [message.subject, message.sender, *recipients])
    if message.html_body:
        yield EmbeddedFile("body.html", io.BytesIO(message.html_body.encode()), is_attachment=True)
    for attachment_number, attachment in enumerate(message.attachments, 1):
        name = attachment.file_name or f"attachment-{attachment_number}"
        if attachment.attached_by_value:
            yield EmbeddedFile(name, io.BytesIO(attachment.file_bytes or b""), is_attachment=True)
        else:
            yield Unread(name, "embedded Outlook item", may_hold_text=True)
