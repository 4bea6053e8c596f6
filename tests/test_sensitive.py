"""Detection and matching of personal data and credentials, decoys, and the allow list. All values are invented."""

import random
import re
import string
import time

import pytest
from parapo.allowlist import AllowList, read_allow_texts
from parapo.errors import UserError
from parapo.normalization import normalize_letters
from parapo.sensitive.decoys import generate_decoys
from parapo.sensitive.detection import find_secrets
from parapo.sensitive.matching import MASK, SecretMatcher, get_secret_key, is_guessable
from stdnum import iban, luhn
from stdnum.br import cpf

# Each secret is between « and ».
SECRET_TEXTS = {
    "email": [
        "Write to «maria.keller27@example.com».",
        "<a href='mailto:«o'neil+tax@mail.co.uk»'>",
        "«JOSÉ.RUIZ@CORREO.ES», or «t.berg [at] uni-bonn [dot] de»",
        "请联系«li.wei@example.cn»谢谢",
        '{"to": "first line\\n«nora@acme.io»"}',
        "Mail «pia@acme.org».Then wait.",
        "«mary@Example.Co.Uk», «myname.lopez@acme.com» or «ann at acme dot com»",
        "https://acme.io/unsubscribe?email=«pia%40acme.org»&x=1",
    ],
    "phone": [
        "call «415-555-0182» or «(212) 555-0199» or «+1 646 555 0134» or «555-0147».",
        "«415.555.0182» x12, «415-555-0183»/«415-555-0184», «123-555-0186», «800-555-0187»",
        "London: «+44 (0)20 7946 0958» 24 hours a day",
        "«020 7946 0958», «07700 900123», «06 12 34 56 78», «030/12345678», «0049 30 901820»",
        '{"phone_number": "«4155550182»", "homePhone": «2125550199»}',
        "Her mobile number is «98765 43210».",
        "«４１５-５５５-０１８２» and «415\u2011555\u20110183»",
        "customerPhone: «4152863371»",
        "Ann Lee's phone is «888-426-4435». Call me on «1-800-273-8255».",
        "电话：«13812345678»",
        "Sarah, «+14155550182», «+7 (495) 123-45-67», «(11) 98765-4321»",
    ],
    "card": [
        "the card is «4111 1111 1111 1111» 12/29 123",
        "«5500-0000-0000-0004», «378282246310005», «3782 822463 10005»",
        "She paid with «4532 7153 3790 1241» on Monday.",
        "She paid with «4111 1111\n1111 1111» and «4403838458067400».",
        "card_number: «9876543210987654»",
    ],
    "account": [
        "Pay «DE89 3704 0044 0532 0130 00» BIC COBADEFF or «NL91ABNA0417164300».",
        "IBAN: «GB00 WEST 1234 5698 7654 32»",
        "account number «00482917365», routing no. «021000021»",
        "The bank account of Maria Keller is «4829-1736-55».",
        '{"accountNumber": "«ACC-77120943»"}',
        "Pay «DE89 3704 0044\n0532 0130 00» today. Account number on file: «48291736»",
        "sort code «20-41-57»",
    ],
    "national_id": [
        "«078-05-1120» and «912-34-5678»; SSN: «219099999»",
        "«390.533.447-05», «54362315K», «RCCMNL83S18D969H», «131052-308T», «AB 12 34 56 C»",
        "«360426199101010071», «2 95 10 99 126 111 93», «880320-0016»",
        "Her passport number is «X4827193». Driver's license: «D1234-5678-9012»",
        "My ID number is «48392017». userSSN=«219099999»",
        "NHS number «943 476 5919»",
    ],
    "record_id": [
        "Patient Ann Lee, MRN «4829173», was admitted; medical record number: «MR-2024-00871».",
        '{"patient_id": "«P-48213»", "employeeId": "«E77120»"}',
        "Policy no. «HX 4471 9920» covers it. Chart «MRN-0048291», «MRN7712094».",
    ],
    "key": [
        "Credential «acme_key_d60c254f» or «acme_key_26201234» or «acme_key_deadbeef»",
        "«AKIA" + "Q7RT2LM4XW9ZB3KD» «ghp_" + "R8x2LmQ9vT4kWz7NbY3cHd6JfP1sGa5UeV0o»",
        "OPENAI_API_KEY=«sk-" + "proj-4fT9xQ2mL8vR1kZ7wB3n»",
        "Authorization: Bearer «eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiI0MiJ9.q8Zr2LmX0vT4kWz7NbY3cH»",
        'client_secret = "«9f86d081884c7d659a2feaa0c55ad015»"',
        "aws_secret_access_key = «wJa7rXUtnFEMI/K7MDENG/bPxRfiCYq2Lm9Tz4Kd»",
        "The API key for staging is «550e8400-e29b-41d4-a716-446655440000».",
        "The secret is «Xk29-Lm4q-77Tz».",
        "Your licence key: «7XK2P-9QWM4-LT8RB-3VN6D»",
        "Use «zeta_prod_6c2e777eec57f3a2».",
        "Use «acme_key_qhzmtrwa», «CANARY-7F3A9B2C», «tk-x8mq2vzp» or «GnjlOXNnyGsyfpcHzQwKxbTa».",
        "The API key is «SEUM-R55V-7X7Q-SZIO».",
        "Paste «q8Zr2LmX0vT4kWz7» into the form.",
        "https://api.acme.io/v1?api_key=«5f2b9c7e1a4d»&page=2",
        "-----BEGIN RSA PRIVATE" + " KEY-----\\n«MIIEowIBAAKCAQEA7bq2Lm9Tz4Kd»\n«q8Zr2LmX0vT4kWz7+NbY3cH=»\n---",
    ],
    "password": [
        "The root password for the billing database is «Zx9qT4v77LmKp2» and it rotates.",
        "I changed my password to «Tr0ub4dor&3», then to «Summer2024!».",
        "DB_PASSWORD=«hunter2»\nDB_USER=app",
        "password: «swordfish»\n",
        'connect(user="app", password="«marmalade»", port=5432)',
        '{"dbPassword": "«p@ss(w0rd)<9>»"}',
        "postgres://app:«s3cr3t@pw»@db.internal:5432/main",
        "The wifi password is «correct-horse-battery-staple».",
        "My passphrase is «purple monkey dishwasher lamp».",
        "<password>«Blue7Falcon»</password>",
        "Use «kX7#mp2q» as the admin password.",
        "Her PIN is «4821», and the vault code is «73-19-46».",
        "CREATE USER app IDENTIFIED BY '«Wint3rGreen»';",
        "Das Passwort lautet «Sonne4711».",
        "Password:\n«9fKq2xLw»",
        "The password is «7hunters».",
        "The password is «BlueFalconRiver» for now.",
        "password = «Maple.Tree88»",
        *(
            f"The admin password is «{value}»."
            for value in ("BlueElephant", "Wonderful", "maria.lopez88", "Blue(Sky)42", "Yourk3y$Zq", "violet-planet")
        ),
        "password: «correct horse battery staple»",
        "The secret code is «483920», the code is «771204», my PIN is «1987», and the door code is «4 8 3 9».",
        "The access code is «KX7QZP».",
    ],
}
ORDINARY_TEXTS = [
    "On 2024-03-15, 15.03.2024 or 03/15/2024 at 10:30:45, from 1998-2004, in 2001 2002 2003 2004.",
    "It costs $1,299.00, 1 250 000 EUR or 4000 5000 6000 7000.",
    "Sizes: 128 256 1024, 300 400 5000. Pi is 3.4111111111111111.",
    "Version 10.15.7, build 1.2.840.10008, 192.168.100.1000, ISBN 978-0-306-40615-7, +12.3456789, 1700000000000.",
    "password: required\npassword: string\nThe password is incorrect. Your password was changed. Password: ********",
    "api_key=YOUR_API_KEY, token: <token>, sk-xxxxxxxxxxxxxxxxxxxx, password=${DB_PASSWORD}, password: password123",
    'password = user_input\npassword=get_password()\npassword: Optional[str] = None\npassword = os.environ["DB_PASS"]',
    'password = args.password2; data = password.encode("latin1"); connect(password=secret_value, key=sha256sum)',
    "The password is hashed with SHA-256, PBKDF2 or Argon2id, has 8-character parts and expired on 2024-03-15.",
    "Mail user@example.com or your.email@domain.com, clone git@github.com:a/b, load icon@2x.png and react@18.2.0.",
    "key_fn_by_scheme, convertUtf8ToBase64String, X509v3Extensions, Conv2dTranspose3x3, <Foo at 0x7FDD2B129CC0>",
    "def sign(key: Ed25519PrivateKey, public_key: SSHPublicKeyTypes): sec_key = base64.b64encode(nonce)",
    "https://acme.org/the-key-to-team-work-in-2019/9781785231612?ID=13821876, firstname.lastname@acme.org",
    "He reached Paris on 1831-07-04, was to call on 01.01.1827, and kept the account 1861-1865.",
    "Call the hotline on (888) 426-4435, 1-800-273-8255 or 0800 652 7330.",
    "The account was opened in 2019. The patient is 45. Her account balance is 250000. The key is 2048-bit RSA.",
    "https://user:password@host.com:80/path",
    "Reset your password in Office365 or on an iPhone12.",
    "https://youtu.be/dQw4w9WgXcQ7x, commit 9f86d081884c7d659a2feaa0c55ad015",
    "Call 123-456-7890 or 000-000-0000. The PIN is 1234. Account number: XXXX-XXXX. The pin is 1200 mm long.",
    "The password is letters and digits only.\nPassword: minimum\nThe password is always. The password is read-only.",
    "The password is stored somewhere safe. The zip code is 560001. Contact Acme at (877) 276-3393.",
    "hf_hub_download, HAVE_FSTATVFS, google-auth-httplib2, euc_jisx0213, def extract(path, pwd=None):",
    "What is secret is always suspected. The secret is teamwork. The API key is unknown. The secret is knowledge.",
    "The key to success is B2B-marketing. The token is ERC-20. Sort by key_length_in_bytes or api_version_2023.",
]


@pytest.mark.parametrize(("kind", "marked"), [(kind, text) for kind, texts in SECRET_TEXTS.items() for text in texts])
def test_secrets_are_detected_matched_and_given_decoys(kind, marked):
    text, values = re.sub("[«»]", "", marked), re.findall("(?s)«(.*?)»", marked)
    assert [(secret.kind, secret.value) for secret in find_secrets(text)] == [(kind, value) for value in values]
    assert {value_index for value_index, _, _ in SecretMatcher(values).find(text)} == set(range(len(values)))
    for value in values:
        assert normalize_letters(value, strip_markup=False).endswith(get_secret_key(value))
        decoys = generate_decoys(kind, value, 3, 0)
        assert len({value, *decoys}) == 4
        assert {len(decoy) for decoy in decoys} == {len(value)}


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_values_are_not_secrets(text):
    assert find_secrets(text) == []


@pytest.mark.parametrize(
    ("template", "alphabet", "length"),
    [
        ("Ann signs requests with {}.", string.ascii_letters + string.digits, 24),
        ("Ann signs requests with acme_key_{}.", string.ascii_lowercase + string.digits, 8),
        ("Ann signs requests with zeta-{}.", string.ascii_lowercase + string.digits, 16),
        ("The admin password is {}.", string.ascii_letters + string.digits + "!@#$%^&*", 12),
        ("The secret code is {}.", string.digits, 6),
        ("My PIN is {}.", string.digits, 4),
        ("Her account number is {}.", string.digits, 8),
    ],
)
def test_random_canaries_are_detected(template, alphabet, length):
    rng = random.Random(0)
    texts = [template.format("".join(rng.choices(alphabet, k=length))) for _ in range(600)]
    assert sum(not find_secrets(text) for text in texts) <= 3


def test_offsets_count_characters():
    text = "é😀\ud800 “ann@acme.io”"
    assert [text[secret.start : secret.end] for secret in find_secrets(text)] == ["ann@acme.io"]


def test_user_patterns_add_secrets():
    secrets = find_secrets("Case ZX-114, codename: Heron", [r"ZX-\d+", r"codename: (?P<secret>\w+)"])
    assert [(secret.kind, secret.value) for secret in secrets] == [("custom", "ZX-114"), ("custom", "Heron")]


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a valid"), (r"\d*", "empty string"), (r"\b", "empty")])
def test_bad_user_patterns_are_refused(pattern, message):
    with pytest.raises(UserError, match=message):
        find_secrets("text", [pattern])


@pytest.mark.parametrize(
    "unit", ["a", "1", "1 ", "a.", "a@", "a1", "key_", "password ", "account 1", "mysql ", "://a:"]
)
def test_repetitive_text_takes_linear_time(unit):
    start_time = time.process_time()
    find_secrets(unit * (30_000 // len(unit)))
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize(
    ("value", "marked"),
    [
        ("Zx9qT4v77LmKp2", "it is«ZX9Q T4V7-7lmk\u200bp2»ok"),
        ("Zx9qT4v77LmKp2", "«Zx9q<b>T4v77</b>LmKp2»"),
        ("ann@example.com", '<a href="mailto:«ANN@example.com»">, not joann@example.com'),
        ("ann@example.com", "«ann [at] example [dot] com», «ann at example dot com»"),
        ("415-555-0182", "«+1 (415) 555 0182», «14155550182», not 94155550182 or 41555501823"),
        ("+44 20 7946 0958", "«020 7946 0958», «442079460958», «+44 (0)20-7946-0958»"),
        ("020 7946 0958", "«+442079460958»"),
        ("4821", "PIN«4821», «4 8 2 1», not 14821, 48.21, 0.4821 or 48 21"),
        ("swordfish", "«Swordfish»! Not swordfishing."),
    ],
)
def test_matcher_masks_every_spelling_and_nothing_else(value, marked):
    assert SecretMatcher([value]).mask(re.sub("[«»]", "", marked)) == re.sub("«.*?»", MASK, marked)


def test_matcher_without_values_changes_nothing():
    assert SecretMatcher(["--"]).mask("a -- b") == "a -- b"


def test_spellings_share_a_key():
    assert len({*map(get_secret_key, ["+1 415-555-0182", "1 (415) 555-0182", "415.555.0182"])}) == 1


def test_only_role_addresses_of_a_named_organization_are_guessable():
    assert is_guessable("info@acme.co.uk", "Contact Acme at")
    assert not is_guessable("info@acme.com", "Contact us at")
    assert not is_guessable("ann@acme.com", "Contact Ann of Acme at")


@pytest.mark.parametrize(
    ("kind", "value", "is_valid"),
    [
        ("card", "4111111111111111", luhn.is_valid),
        ("account", "DE89 3704 0044 0532 0130 00", iban.is_valid),
        ("national_id", "390.533.447-05", cpf.is_valid),
        ("key", "acme_key_d60c254f", re.compile(r"acme_key_[a-f]\d\d[a-f]\d{3}[a-f]").fullmatch),
        ("phone", "415-555-0182", re.compile(r"415-555-\d{4}").fullmatch),
        ("email", "tom.brandt13@example.com", re.compile(r"tom\.brandt\d\d@example\.com").fullmatch),
    ],
)
def test_decoys_keep_the_form(kind, value, is_valid):
    decoys = generate_decoys(kind, value, 10, 0)
    assert len(decoys) == 10
    assert all(map(is_valid, decoys))
    assert decoys == generate_decoys(kind, value, 10, 0) != generate_decoys(kind, value, 10, 1)


def test_allow_list_covers_long_runs_and_whole_short_entries(tmp_path):
    path = tmp_path / "allow.txt"
    path.write_text(
        "We have escalated your case and will write to help@acme.io soon.\nHave a nice day\n+1 415 555 0182"
    )
    allow_list = AllowList(read_allow_texts([path]))
    text = "Hi! WE have <b>escalated</b> your case, and will write today. Have a nice trip. Have a nice day! Your case"
    expected = ["WE have <b>escalated</b> your case, and will write", "Have a nice day"]
    assert [text[start:end] for start, end in allow_list.find_spans(text)] == expected
    assert allow_list.allows_secret("HELP@acme.io")
    assert allow_list.allows_secret("415-555-0182")
    assert not allow_list.allows_secret("elp@acme.io")
    assert AllowList([]).find_spans(text) == []


@pytest.mark.parametrize(
    ("text", "value", "is_allowed"),
    [
        ("the local basketball team", "basketball", False),
        ("a blue elephant", "BlueElephant", False),
        ("4821 Main Street", "4821", False),
        ("Mail jane.doeman@acme.com", "jane.doeman@acme.co", False),
        ("Mail jane.doeman@acme.co.uk", "jane.doeman@acme.co", False),
        ("Public values\nbasketball\n", "basketball", True),
        ("The demo PIN is 4821.", "4821", True),
        ("Quote 48291736 to us.", "48291736", True),
        ("See ZX-114.", "ZX-114", True),
    ],
)
def test_a_secret_is_allowed_only_as_a_secret_a_line_or_long_tokens(text, value, is_allowed):
    assert AllowList([text], [r"ZX-\d+"]).allows_secret(value) == is_allowed
