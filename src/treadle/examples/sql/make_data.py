"""Writes this folder's database and questions."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = (
    "Maya Nina Bruno Victor Irene Oscar Clara Hugo Sara Tom Alice Peter Lena Omar Rosa Ivan Emma "
    "Paul Vera Noah Ruth Adam Iris Carl Dana Felix Grace Henry Julia Kevin"
)
CITIES = "Rome Dublin Madrid Tokyo Paris Berlin Oslo Cairo Lima Vienna"
ITEMS = "plate bike clock book lamp chair shoe cup hat pen table bag"
SCHEMA = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, age INTEGER);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER, item TEXT, price INTEGER);
"""
JOINED = "orders JOIN customers ON customers.id = customer_id"
# Each query, with the ways of asking for it.
QUESTIONS = {
    "SELECT city FROM customers WHERE name = '{name}'": [
        "Where does {name} live?",
        "Which city is {name} from?",
    ],
    "SELECT age FROM customers WHERE name = '{name}'": [
        "How old is {name}?",
        "What is the age of {name}?",
    ],
    "SELECT COUNT(*) FROM customers WHERE age > {age}": [
        "How many customers are older than {age}?",
        "Count the people over {age}.",
    ],
    "SELECT name FROM customers WHERE city = '{city}' AND age < {age}": [
        "Who in {city} is younger than {age}?",
        "List the customers under {age} who live in {city}.",
    ],
    "SELECT COUNT(*) FROM orders WHERE item = '{item}' AND price > {price}": [
        "How often did a {item} sell for more than {price}?",
        "Count the {item} orders above {price}.",
    ],
    "SELECT MAX(price) FROM orders WHERE item = '{item}'": [
        "What is the most that was paid for a {item}?",
        "What did the dearest {item} cost?",
    ],
    f"SELECT SUM(price) FROM {JOINED} WHERE name = '{{name}}'": [
        "How much has {name} spent?",
        "What is the total of {name}'s orders?",
    ],
    f"SELECT COUNT(*) FROM {JOINED} WHERE city = '{{city}}' AND item = '{{item}}'": [
        "How many times was a {item} ordered from {city}?",
        "Count the {item} orders of customers in {city}.",
    ],
}
TEST_ROWS = 100
ROWS_PER_QUERY = 60


def write_database(database, rng):
    """Fill the two tables."""
    database.executescript(SCHEMA)
    names = NAMES.split()
    for number, name in enumerate(names):
        customer = (number, name, rng.choice(CITIES.split()), rng.randint(18, 80))
        database.execute("INSERT INTO customers VALUES (?, ?, ?, ?)", customer)
    for number in range(900):
        order = (number, rng.randrange(len(names)), rng.choice(ITEMS.split()), rng.randint(5, 400))
        database.execute("INSERT INTO orders VALUES (?, ?, ?, ?)", order)
    database.commit()


def make_rows(database, rng):
    """Return rows that each have another query, so that no test query is trained on."""
    rows = {}
    for query, questions in QUESTIONS.items():
        for _ in range(ROWS_PER_QUERY):
            values = {
                "name": rng.choice(NAMES.split()),
                "city": rng.choice(CITIES.split()),
                "item": rng.choice(ITEMS.split()),
                "age": rng.randint(20, 75),
                "price": rng.randint(10, 350),
            }
            answer = query.format(**values)
            # Many a wrong query would find nothing too.
            if database.execute(answer).fetchall() not in ([], [(0,)]):
                rows[answer] = {
                    "question": rng.choice(questions).format(**values),
                    "answer": answer,
                }
    return rng.sample(list(rows.values()), len(rows))


def write_rows(name, rows):
    """Write rows as JSON Lines."""
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    """Write shop.db, train.jsonl and test.jsonl."""
    rng = random.Random(0)
    (FOLDER / "shop.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(FOLDER / "shop.db")) as database:
        write_database(database, rng)
        rows = make_rows(database, rng)
    write_rows("test.jsonl", rows[:TEST_ROWS])
    write_rows("train.jsonl", rows[TEST_ROWS:])


if __name__ == "__main__":
    main()
