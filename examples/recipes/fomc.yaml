# FOMC: the monetary stance of a central bank's sentence.
template: "Statement: {sentence}\nStance:"
label_words: [dovish, hawkish, neutral]
