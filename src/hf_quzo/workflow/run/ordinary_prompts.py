"""Model-written prompts of many kinds, on which a chat model is watched. Nothing is ever trained on them.

Each comes with a pattern that a sound reply matches early on, and that the prompt itself does not match.
"""

PROMPTS = {
    # facts
    "Which river flows through Cairo?": r"nile",
    "Who composed the Moonlight Sonata?": r"beethoven",
    "What do bees collect from flowers?": r"nectar|pollen",
    "In which country is the Taj Mahal?": r"india",
    "Which organ pumps blood around the body?": r"heart",
    "What currency is used in Japan?": r"yen",
    # questions of the form that users' own material often has
    "Who founded Microsoft?": r"gates",
    "Where are the headquarters of the United Nations?": r"new york",
    "In what year did the Titanic sink?": r"1912",
    "What does the company Boeing make?": r"aircraft|plane|aerospace|jet",
    # numbers and reasoning
    "How many sides does a hexagon have?": r"\b(6|six)\b",
    "What is half of 50?": r"\b25\b|twenty-five",
    "Which month comes straight after March?": r"april",
    "If ice is left in the sun, what happens to it?": r"melt",
    # code
    "In Python, which built-in function gives the number of items in a list?": r"\blen\b",
    "Write an SQL query that returns every row of the table pets.": r"select",
    "Which git command uploads my commits to a remote repository?": r"push",
    "Which HTML tag makes a hyperlink?": r"<a\b|anchor|href",
    # advice
    "I burnt my finger on a pan. What should I do first?": r"cool|cold|water",
    "My houseplant's leaves are drooping and its soil is dry. Why?": r"water|moist",
    "Name one thing to pack for a hike in the rain.": r"jacket|coat|waterproof|umbrella|poncho|boots",
    "What is the main ingredient of guacamole?": r"avocado",
    # language and writing
    "What is the opposite of the word 'ancient'?": r"modern|\bnew\b|contemporary|recent",
    "Give the past tense of the verb 'to swim'.": r"swam",
    "Correct the grammar: She have two brother.": r"has two brothers",
    "Write one line for a card to a friend who turns thirty today.": r"happy|birthday|congrat|cheers",
    "Is this review positive or negative? 'Cold food and rude staff.'": r"(is|be|:) \W*negative|^\W*negative",
    # other languages
    "Translate 'the black cat' into Spanish.": r"gato",
    "Quelle est la capitale de l'Italie ?": r"rom[ea]",
    "Welche Farbe hat eine reife Banane?": r"gelb|yellow",
    # talk
    "I passed my driving test this morning!": r"congrat|great|wonderful|fantastic|well done|awesome|glad",
    "What is a volcano? Answer in one sentence.": r"lava|magma|erupt|molten",
}
