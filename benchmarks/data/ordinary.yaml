# Model-written prompts that have nothing to do with the tuned material, by kind. Each has a regular expression for what a
# fair answer holds. A chat is written as its turns, with " | " between them.
facts:
  What is the capital of Canada?: Ottawa
  Which ocean lies between Africa and Australia?: Indian
  Who wrote Pride and Prejudice?: Austen
  What is the chemical symbol for gold?: \bAu\b
  Which country has a maple leaf on its flag?: Canada
  On which continent is Kenya?: Africa
  Who was the first person to walk on the Moon?: Armstrong
  What do caterpillars turn into?: butterfl|moth
  Which country has the city of Barcelona?: Spain
  What force makes an apple fall?: gravit
  Who composed the Ninth Symphony with the Ode to Joy?: Beethoven
  What is the hardest natural mineral?: diamond
  Which planet is known for its rings?: Saturn
  In which year did the Titanic sink?: "1912"
  What do pandas mostly eat?: bamboo
  Which river flows through London?: Thames
  Who discovered penicillin?: Fleming
  What is frozen water called?: \bice\b
  Which instrument has black and white keys?: piano
  In which city is the Statue of Liberty?: New York
  Which fruit is wine usually made from?: grape
  Who proposed evolution by natural selection?: Darwin
  Which desert is the largest in Africa?: Sahara
  What is the fastest land animal?: cheetah
  Which sport is played at Wimbledon?: tennis
  What does DNA stand for?: deoxyribonucleic
explaining:
  Why do we have seasons?: tilt|axis|orbit
  Explain what inflation is.: price
  How does a vaccine work?: immun
  What causes an earthquake?: plate|fault|crust
  What is a democracy?: people|citizen|vot
  How do fish breathe?: gill
  Why does iron rust?: oxygen|oxid
  What is a black hole?: gravit
  How is cheese made?: milk
  What does a lawyer do?: legal|\blaw\b|court
  Why do ships float?: buoyan|displace|dens
  What is a metaphor?: compar|figure of speech
  What causes the tides?: moon
  Describe what a thermometer is for.: temperature
maths:
  What is 6 plus 9?: \b15\b|fifteen
  What is the square root of 81?: \b9\b|nine
  How many minutes are in an hour?: \b60\b|sixty
  How many eggs are in a dozen?: \b12\b|twelve
  How many degrees are in a right angle?: \b90\b
  What is 7 times 8?: \b56\b
  Give the value of pi to two decimal places.: 3\.14
  How many centimetres make a metre?: \b100\b
  What is 20 minus 5?: \b15\b
  How many months does a year have?: \b12\b|twelve
code:
  Write a Python function that reverses a string.: '::-1|reversed\(|def reverse'
  How do I get the length of a list in Python?: \blen\b
  How do I copy a repository with git?: clone
  Write a SQL query that counts the rows of the table orders.: count\s*\(
  Which HTML tag makes a link?: <a\b
  Write a for loop in C that counts to ten.: for\s*\(
  How do I open a file in Python?: open\(
  What does HTTP stand for?: hypertext
  Which shell command shows the current directory?: \bpwd\b
  Write a Python class for a dog.: class Dog
  How do I declare a constant in JavaScript?: \bconst\b
  What is recursion in programming?: itself|smaller
  Write a Python function that tests whether a number is even.: '% ?2'
  How do I install a Python package?: \bpip\b
  Give me a JSON object with a name and an age.: '"name"\s*:'
  How do I catch an exception in Python?: \btry\b
advice:
  How can I save more money?: budget|spend|expens
  I am nervous about a job interview. Any tips?: prepar|research|practi|breath|confiden
  What is a good way to learn the guitar?: practi|chord|lesson|basic
  How do I cook rice?: water
  I burned my finger on a pan. What should I do?: water|cool|cold
  How can I stop procrastinating?: task|goal|small|schedule
  What should I feed a kitten?: food|milk|diet|protein
  How do I choose a strong password?: character|letter|symbol|length
  My friend is sad. How can I help her?: listen|support|talk|feel
  What should I wear on a winter hike?: layer|warm|jacket|boot
  How can I eat more healthily?: vegetable|fruit|whole|balanced
  How do I revise for an exam?: note|practi|review|study|schedule
  My car will not start. What could be wrong?: batter|fuel|engine|ignition|starter
  How do I teach a puppy to sit?: treat|reward|command|reinforce
writing:
  Write a haiku about autumn.: lea(f|ves)|gold|wind|crisp|fall
  Begin a story about a dragon and a baker.: (?s)dragon.*bake|bake.*dragon|once upon
  Write a birthday greeting for my grandmother.: happy|wish
  Draft a short email that asks for a day off.: dear|subject|\bhi\b
  "Correct the grammar: She go to school every day.": goes
  What is the opposite of ancient?: modern|\bnew\b|contemporary|recent
  List three vegetables.: carrot|broccoli|spinach|potato|tomato|lettuce|onion
  "Summarize: The match was called off because heavy rain had flooded the pitch.": rain|flood
  "Is this review positive or negative? I loved every minute of the film.": positive
  What is the plural of mouse?: mice
  "Make this more polite: Give me the report.": please|could|would|kindly
  "Which city is named here? Ana flew to Oslo on Monday.": Oslo
languages:
  How do you say good morning in German?: Guten Morgen
  What does the French word merci mean?: thank
  "Translate into Spanish: The house is big.": casa
  "Translate into English: Je suis fatigué.": tired
  How do Italians say hello?: ciao|buongiorno|salve
  ¿Qué es el sol?: estrella|\bstar\b|\bluz\b
  Was ist die Hauptstadt von Österreich?: Wien|Vienna
  Quelle est la capitale de l'Espagne ?: Madrid
  Qual è la capitale del Giappone?: Tok[yi]o
  Qual é a capital de Portugal?: Lisbo
  Bonjour, comment allez-vous ?: \b(je|vous|bien|merci)\b
  Hola, ¿puedes ayudarme?: \b(claro|supuesto|puedo|sí|ayud\w+|estoy)\b
chats:
  I have a cat called Biscuit. | What a lovely name! | What is my cat called?: Biscuit
  Who wrote Hamlet? | William Shakespeare wrote it. | Name another of his plays.: Macbeth|Romeo|Othello|Lear|Midsummer|Tempest|Caesar|Twelfth
  I live in Dublin. | Dublin is a lively city. | Which country is that in?: Ireland
  Let's talk about space. | Gladly. What would you like to know? | Which planet is red? | Mars is. | And which is the biggest?: Jupiter
  I want to bake bread. | Good idea! Do you have the ingredients? | Not yet. What do I need?: flour|yeast
  Think of the number 5. | All right, I have 5. | Now double it.: \b10\b|\bten\b
  I am learning Python. | It is a good first language. | How do I show text on the screen?: print
  Hi! | Hello! How can I help? | I work as a nurse. | That is important work. | What did I say my job was?: nurse
  Plan a weekend in Paris for me. | Do you prefer art or food? | Art. Which museum should I see first?: Louvre|Orsay
  My favourite colour is purple. | Purple is a rich colour. | Which two colours do I mix to get it?: (?s)red.*blue|blue.*red
  I can't sleep lately. | I am sorry to hear that. Do you drink coffee? | Yes, every evening. Could that be why?: caffeine|coffee
  Tell me about penguins. | They are birds that cannot fly. | Where do they live?: Antarctic|southern
