"""The smallest Word and Excel files."""

import io
import zipfile

_SCHEMAS = "http://schemas.openxmlformats.org"


def zipped(parts):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in parts.items():
            archive.writestr(path, content)
    return data.getvalue()


def _links(kind, *targets):
    link = '<Relationship Id="r{}" Type="{}/officeDocument/2006/relationships/{}" Target="{}"/>'
    links = "".join(link.format(at, _SCHEMAS, kind, target) for at, target in enumerate(targets))
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{links}</Relationships>'


def _package(main, kind, parts):
    main_type = f"application/vnd.openxmlformats-officedocument.{kind}.main+xml"
    override = f'<Override PartName="/{main}" ContentType="{main_type}"/>'
    types = f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">{override}</Types>'
    return zipped({"[Content_Types].xml": types, "_rels/.rels": _links("officeDocument", main)} | parts)


def docx(text):
    body = f"<body><p><r><t>{text}</t></r></p></body>"
    document = f'<document xmlns="{_SCHEMAS}/wordprocessingml/2006/main">{body}</document>'
    return _package("word/document.xml", "wordprocessingml.document", {"word/document.xml": document})


def xlsx(**sheets):
    """Each sheet is a dict from a cell's address to its text or number."""
    space = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{_SCHEMAS}/officeDocument/2006/relationships"'
    listed = "".join(f'<sheet name="{name}" sheetId="{at + 1}" r:id="r{at}"/>' for at, name in enumerate(sheets))
    parts = {
        "xl/workbook.xml": f"<workbook {space}><sheets>{listed}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": _links("worksheet", *(f"worksheets/{name}.xml" for name in sheets)),
    }
    for name, cells in sheets.items():
        row = "".join(
            f'<c r="{at}" t="{"str" if isinstance(value, str) else "n"}"><v>{value}</v></c>'
            for at, value in cells.items()
        )
        parts[f"xl/worksheets/{name}.xml"] = f"<worksheet {space}><sheetData><row>{row}</row></sheetData></worksheet>"
    return _package("xl/workbook.xml", "spreadsheetml.sheet", parts)
