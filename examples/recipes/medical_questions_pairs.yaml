# Medical question pairs: do two patients ask the same thing?
template: "First question: {question_1}\nSecond question: {question_2}\nThe questions are"
label_words: [different, similar]
